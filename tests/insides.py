"""The one place where tests look inside a table, to tell a cheap operation from a dear one."""


def memory_of(weight):
    """Return a copy of a table's memory as it is, with whatever rows are behind."""
    column = getattr(weight, "_column", None)
    return (weight.detach() if column is None else column.tensor).clone()


def is_behind(weight):
    """Tell whether a table has taken a step since all its rows were last brought up to date."""
    return hasattr(weight, "_table") and weight._table.behind


def is_listed(grad):
    """Tell whether a gradient is held as a list of rows, and not in dense memory."""
    rows = getattr(grad, "_rows", None)
    return grad.is_sparse if rows is None else rows.is_list


def table_of(weight):
    return weight._table


def cost_of(optimizer, weight):
    """Return what the last step cost a table, and why."""
    return optimizer._planner.bindings[id(weight)].cost
