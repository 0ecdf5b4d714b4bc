"""The calls of Windows' kernel32 that Python lacks. Only Windows can import this."""

import sys

assert sys.platform == "win32"

import ctypes
import msvcrt
import os
from ctypes import wintypes

# From Windows' headers.
_READ_ATTRIBUTES = 0x80
_READ_AND_WRITE = 0xC0000000
_SHARE_READ_WRITE_DELETE = 7
_OPEN_EXISTING = 3
_BACKUP_SEMANTICS = 0x02000000  # Without it, a folder cannot be opened.
_FILE_BASIC_INFO = 0
_INVALID_HANDLE = wintypes.HANDLE(-1).value
_NANOSECONDS_PER_TICK = 100


class _BasicInfo(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("creation_time", "access_time", "write_time", "change_time")),
        ("attributes", wintypes.DWORD),
    )


_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_create_file = _kernel32.CreateFileW
_create_file.restype = wintypes.HANDLE
_create_file.argtypes = (
    *(wintypes.LPCWSTR, wintypes.DWORD, wintypes.DWORD, wintypes.LPVOID),
    *(wintypes.DWORD, wintypes.DWORD, wintypes.HANDLE),
)
_get_information = _kernel32.GetFileInformationByHandleEx
_get_information.argtypes = (wintypes.HANDLE, ctypes.c_int, wintypes.LPVOID, wintypes.DWORD)


def open_deletable(path: str | os.PathLike[str], *, for_writing: bool) -> int:
    """Opens an existing file or folder, which can still be renamed and deleted. Returns a descriptor.

    Unless it is `for_writing`, only its attributes can be read. See
    https://learn.microsoft.com/windows/win32/api/fileapi/nf-fileapi-createfilew.
    """
    access = _READ_AND_WRITE if for_writing else _READ_ATTRIBUTES
    name = os.fspath(path)
    handle = _create_file(name, access, _SHARE_READ_WRITE_DELETE, None, _OPEN_EXISTING, _BACKUP_SEMANTICS, None)
    if handle == _INVALID_HANDLE:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def change_time_ns(descriptor: int) -> int:
    """When a file's content or attributes last changed, in nanoseconds since 1601. 0 on a disk that does not tell.

    See https://learn.microsoft.com/windows/win32/api/winbase/ns-winbase-file_basic_info.
    """
    information = _BasicInfo()
    handle = msvcrt.get_osfhandle(descriptor)
    _get_information(handle, _FILE_BASIC_INFO, ctypes.byref(information), ctypes.sizeof(information))
    return int(information.change_time) * _NANOSECONDS_PER_TICK
