"""``zero1-optim compare``: runs the user's command plain and sharded, and says if the two agree.

``job`` runs it once, as ``run`` would, with a ``recorder`` in each rank that writes ``records``.
``gaps`` measures how far two runs are apart, ``verdict`` decides what that means, with more runs if
it needs them, and ``table`` shows the result.
"""
