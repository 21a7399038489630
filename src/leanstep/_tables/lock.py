"""The one lock under which every table is read and written."""

import os
import threading

#: One lock for all tables leaves no order in which to get it wrong. Kernels use all of torch's
#: threads while it is held, so a lock for each table would gain little.
LOCK = threading.RLock()

# A child must get neither a half-written row nor a lock that another thread holds.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )
