"""The loader's stages, which `epoch` puts together.

The `sampler` says which samples make a batch, or `readers` take them from an iterable. Workers load
them with the `fetcher` and write them straight into the rows of the `batch`.
"""
