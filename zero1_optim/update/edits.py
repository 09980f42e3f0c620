"""What two ranks' records of edits to ``optimizer.state`` say about which of them is ahead."""

from typing import NamedTuple


class Edits(NamedTuple):
    """One rank's, since the last joint change of the state."""

    changes: int  # joint ones that it has finished
    most: dict[str, int]  # of any one value: of all (""), and of each by name and parameter
    total: int
    used_at: int  # its `Monitor.progress` when it last used the state
    edited_at: int  # and when it can last have edited it
    progress: int
    reads: int  # its state_dict() calls since its last collective
    reading: bool  # whether it is in some optimizer's state_dict() too
    has_read: bool  # whether it has left this one's, with no edit or collective since
    edited: list[str]  # the values in `most` that were changed, and not merely moved
    read_at: list[int]  # the places in the program where it has read with exactly these edits
    last_edit: list[int]  # the lines of the calls that made the latest one, if it was seen
    blocked: bool = False  # whether it has gone on and waits for the rank that asks

    def exceeds(self, other: "Edits") -> bool:
        """Whether it has made more edits to values of which both hold a part."""
        return any(count > other.most.get(scope, count) for scope, count in self.most.items())

    def has_passed(self, other: "Edits") -> bool:
        """Whether it reads, after a collective that came after all the other's edits."""
        reads = self.reading or self.has_read
        return reads and 0 <= other.used_at < min(self.progress, other.progress)

    def may_trail(self, other: "Edits") -> bool:
        """Whether it may yet reach edits that the other skipped, holding no part of the values."""
        beside = (self.reading or self.has_read) and self.reads >= other.reads
        under_way = not (beside or self.blocked)
        unsynced = other.used_at >= min(self.progress, other.progress)
        return under_way and unsynced and not self.most.keys() <= other.most.keys()

    def may_lead(self, other: "Edits") -> bool:
        """Whether it has edits that the other cannot count, which may follow the other's read.

        A collective or a read that both have come to shows that they do not. Without one, a loop
        that edits and then saves looks the same as one that saves between two edits.
        """
        unsynced = self.edited_at >= min(self.progress, other.progress)
        apart = set(self.read_at).isdisjoint(other.read_at)
        return unsynced and apart and not other.most.keys() >= set(self.edited)

    def is_elsewhere(self, other: "Edits", read: list[int]) -> bool:
        """Whether the source shows what the counts cannot: it edits after the read, or is late."""
        leads = self.may_lead(other) and self.last_edit > max(read, other.last_edit)
        return leads or (self.may_trail(other) and self.last_edit < other.last_edit)
