"""Lets ``step()`` return while parameters are still arriving, so that forward hides their journey.

No read may see a weight that has not arrived. The `guard` makes every operator wait for it, and the
first forward passes show which parameters other code uses (`uses`). Those are awaited in
``step()``, as is any whose memory has another holder. `overlap` ties the two to an optimizer.
"""
