"""The table of a parameter that is a `DTensor`."""

from typing import Any

from leanstep._dtensors import local
from leanstep._tables.table import Table


class DTensorTable(Table):
    """Its columns are this rank's parts, which FSDP2 may replace inside the same `DTensor`."""

    def is_current(self, state: dict[str, Any], setup: Any) -> bool:
        parts = zip(map(local, self.tensors), self.columns.tensors, strict=True)
        return super().is_current(state, setup) and all(
            (now.data_ptr(), now.nbytes) == (then.data_ptr(), then.nbytes) for now, then in parts
        )
