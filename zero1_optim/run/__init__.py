"""``python -m zero1_optim run``: shards the optimizers of a script that knows nothing of us.

``command`` replaces this process with ``python script.py``, so the script runs as it always does.
Python imports ``startup/sitecustomize.py`` first, there and in each process that the script
starts, and that starts a ``Watcher`` once torch has been imported. The watcher notices optimizers
and DDP wrappers as they are built. Before a wrapper's first forward pass the ranks vote
(``vote``) on whether anything stands in the way (``obstacles``), and then turn the optimizer
object into a sharded one (``in_place``). ``report`` tells the user.
"""
