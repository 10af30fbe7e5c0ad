"""Damage of the kind that a disk does: it leaves a file's size and time as they were."""

import os


def largest_file(folder):
    return max(filter(os.path.isfile, folder.rglob("*")), key=os.path.getsize)


def flip_middle(path):
    before, data = path.stat(), bytearray(path.read_bytes())
    middle = slice(len(data) // 2, len(data) // 2 + 64)
    data[middle] = bytes(byte ^ 0x40 for byte in data[middle])
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
