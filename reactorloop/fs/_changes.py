"""Calls that modify paths. Cancelling dequeues a job, or waits for a job that has started."""

import os
import shutil

from ._offload import PathFunction, offload_function

__all__ = ["chmod", "copy2", "copyfile", "copytree", "link", "makedirs", "mkdir", "move", "remove"]
__all__ += ["rename", "replace", "rmdir", "rmtree", "symlink", "unlink", "utime"]

chmod = offload_function("os.chmod", lambda: os.chmod)
copy2 = offload_function("shutil.copy2", lambda: shutil.copy2)
copyfile = offload_function("shutil.copyfile", lambda: shutil.copyfile)
copytree = offload_function("shutil.copytree", lambda: shutil.copytree)
link = offload_function("os.link", lambda: os.link)
makedirs = offload_function("os.makedirs", lambda: os.makedirs)
mkdir = offload_function("os.mkdir", lambda: os.mkdir)
move = offload_function("shutil.move", lambda: shutil.move)
remove = offload_function("os.remove", lambda: os.remove)
rename = offload_function("os.rename", lambda: os.rename)
replace = offload_function("os.replace", lambda: os.replace)
rmdir = offload_function("os.rmdir", lambda: os.rmdir)
rmtree: PathFunction[..., None] = offload_function("shutil.rmtree", lambda: shutil.rmtree)
symlink = offload_function("os.symlink", lambda: os.symlink)
unlink = offload_function("os.unlink", lambda: os.unlink)
utime = offload_function("os.utime", lambda: os.utime)
