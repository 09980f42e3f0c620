"""``zero1-optim run``: shards the optimizers of a command that knows nothing of us.

``command`` reads the options, and ``program`` works out what to start, and how. That runs under
``supervisor``. Each Python process below it imports ``startup``, which starts a ``Watcher``
once torch has been imported. The watcher notices optimizers and DDP wrappers as they are built.
Before a wrapper's first forward pass the ranks vote (``vote``) on whether anything stands in the
way (``obstacles``), and then turn the optimizer object into a sharded one (``in_place``).
``report`` tells the user, and leaves notes in a file for the supervisor. ``messages`` puts flags
in the place of keywords in the optimizer's errors.
"""
