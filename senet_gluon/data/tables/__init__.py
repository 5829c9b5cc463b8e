"""Labels in a table: a file, a DataFrame, or lists of paths and labels."""

from senet_gluon.data.tables.cells import TABLE_SUFFIXES
from senet_gluon.data.tables.columns import TableOptions
from senet_gluon.data.tables.sources import from_frame, from_paths, read_tables

__all__ = ["TABLE_SUFFIXES", "TableOptions", "from_frame", "from_paths", "read_tables"]
