"""Where a table's rows can lie besides a tensor of fixed size: in growing memory, or on disk."""
