"""The maths: one small file per algorithm, with no loop, device or layout in it."""
