"""Compile for a card that is not there, and count what the program does on ordinary data."""

import collections
import functools
import math
import re
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

CARDS = {  # compute capability, multiprocessors, and the bytes of shared memory in each
    "H100": ("major: 9 feature_extension: ACCELERATED_FEATURES", 132, 228 << 10),
    "A100": ("major: 8", 108, 164 << 10),
}
IDLE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}


@functools.cache
def devices(card):
    capability, cores, shared = CARDS[card]
    limits = {
        "core_count": cores,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.5,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 1 << 16,
        "registers_per_core_limit": 1 << 16,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": shared - 1024,
        "shared_memory_per_core": shared,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "l2_cache_size": 40 << 20,
        "device_memory_size": 80 << 30,
        "memory_bandwidth": 2 * 10**12,
        "cuda_compute_capability": f"{{ {capability} }}",
    }
    info = " ".join(f"{name}: {value}" for name, value in limits.items())
    target = f'platform_name: "CUDA" device_description_str: "{card}" gpu_device_info {{ {info} }}'
    target += " runtime_version { major: 13 } dnn_version_info { major: 9 minor: 10 }"
    topology = topologies.get_topology_desc(card, "cuda", target_config=target, topology="1x1x2")
    return topology.devices


def compiled(card, function, *shapes, there=None):
    there = there or jax.sharding.make_single_device_sharding(devices(card)[0])
    arguments = (jax.ShapeDtypeStruct(*shape, sharding=there) for shape in shapes)
    lowered = jax.jit(function).lower(*arguments)
    products = re.findall("stablehlo.dot_general.*", lowered.as_text())
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)  # and not TF32
    return lowered.compile({"xla_gpu_autotune_level": 0})


class Launch(NamedTuple):
    target: str  # of a library call, or the kind of instruction
    operands: list[str]  # their types
    reads: list[int]  # bytes
    written: int


def size(types):
    """Of all the arrays in a type of HLO, in bytes."""
    arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", types)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
        for bits, shape in arrays
    )


def launches(program):
    """In the cheapest branch of each condition. A loop whose length is not fixed does not run."""
    bodies = collections.defaultdict(dict)
    for line in program.as_text().splitlines():
        if header := re.match(r"(ENTRY)? ?%(\S+) .*{$", line):
            body = bodies[header[1] or header[2]]
        elif found := re.match(r" +(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)", line):
            body[found[1]] = found[2], found[3], re.findall(r"%([^\s,]+)", found[4]), found[5]

    def walk(name):
        for result, kind, operands, rest in (body := bodies[name]).values():
            called = re.findall(r"%([\w.-]+)", rest.partition("metadata")[0])
            if kind == "conditional":
                yield from min((list(walk(branch)) for branch in called), key=traffic)
            elif kind == "while":
                trips = re.search(r'known_trip_count":{"n":"(\d+)', rest)
                yield from walk(called[0])
                yield from list(walk(called[1])) * int(trips[1] if trips else 0)
            elif kind == "call":
                yield from walk(called[0])
            elif kind not in IDLE and not kind.endswith("-done"):
                types = [body[operand][0] for operand in dict.fromkeys(operands)]
                target = re.search('custom_call_target="(.*?)"', rest)
                yield Launch(
                    target[1] if target else kind, types, list(map(size, types)), size(result)
                )

    return list(walk("ENTRY"))


def traffic(launches):
    """An upper bound, since a launch may touch only part of an array."""
    return int(np.sum([sum(launch.reads) + launch.written for launch in launches]))
