"""What one of ``doctor``'s checks says."""

from typing import Literal

#: The check, its status, and the detail.
Result = tuple[str, Literal['ok', 'warning', 'failed'], str]
