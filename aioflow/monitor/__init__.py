"""Looking inside a running process.

`server` answers on a Unix socket in each process, which `service` opens with the session. `client`
is what `aioflow inspect`, `top`, `trace` and `session reset` use to ask it. `trace` records
timelines, and `doctor` checks the installation. The commands start quickly because `client` needs
neither NumPy nor `server`, so this file imports nothing.
"""
