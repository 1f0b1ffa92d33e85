"""The `torch.distributed` back end named "aioflow".

`process_group` turns each of torch's calls into one of `af.dist`, on `memory` that both share.
`work` is the handle that torch waits on. `rendezvous` registers the back end, and finds the ranks
under each launcher.
"""
