"""Who owns what.

Ranks must agree on the owner of every element without talking. So the *plan* follows from sizes
alone: it cuts the parameters into buckets, and each bucket into one shard for each rank. It is
made again only when a parameter is added, moved, cast or resized.
"""
