"""An estimate, and how it prints."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes on the rank that holds most. Activations are not included."""

    parameter_bytes: int
    gradient_bytes: int
    state_bytes: int  # with the master weights and the weight averages
    staging_bytes: int  # held only while gradients or weights travel
    unsharded: "MemoryEstimate | None" = None  # the same training with nothing divided
    communicator_bytes: int = 0  # an allowance for the private NCCL communicators
    host_bytes: int = 0  # offloaded state, which no other figure includes

    @property
    def total_bytes(self) -> int:
        tensors = self.parameter_bytes + self.gradient_bytes + self.state_bytes + self.staging_bytes
        return tensors + self.communicator_bytes

    def __str__(self) -> str:
        rows = {
            "parameters": "parameter_bytes",
            "gradients": "gradient_bytes",
            "optimizer state": "state_bytes",
            "staging": "staging_bytes",
            "communicator": "communicator_bytes",
            "total": "total_bytes",
        }
        notes = ["Activations are not included. 1 GB is 10^9 bytes."]
        if self.communicator_bytes:
            notes.append("The communicator is an allowance for NCCL on a GPU, not a measurement.")
        else:
            del rows["communicator"]
        if self.host_bytes:
            del rows["total"]
            rows |= {"device total": "total_bytes", "host": "host_bytes"}
        columns = {"per rank": self} | ({"unsharded": self.unsharded} if self.unsharded else {})
        lines = [f"{'':<16}" + "".join(f"{title:>13}" for title in columns)]
        for label, name in rows.items():
            cells = (show_bytes(getattr(column, name)) for column in columns.values())
            lines.append(f"{label:<16}" + "".join(f"{cell:>13}" for cell in cells))
        return "\n".join(lines + notes)


def show_bytes(count: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= scale:
            return f"{count / scale:,.2f} {unit}"
    return f"{count} B"
