"""Arrays over 2 processes with 2 devices each, under jax.distributed and mpirun."""

import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from job import rank, scenario
from lbsummary import Summary, SummaryWriter
from lbsummary.debug import TensorInspector

jax.config.update("jax_num_cpu_devices", 2)
address = f"127.0.0.1:{sys.argv[1]}"
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate")
mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("process", "device"))
own = Mesh(jax.local_devices(), ("device",))
VALUES = np.arange(48, dtype=np.float32).reshape(4, 12) - 7
SPECS = {
    "both": P("process", "device"),
    "rows": P("process"),
    "columns": P(None, "device"),
    "interleaved": P(None, ("device", "process")),
    "copies": P(),
}


class Parameter:
    def __jax_array__(self):
        return arrays["both"]


def spread(values, spec, over=mesh):
    return jax.make_array_from_callback(values.shape, NamedSharding(over, spec), values.__getitem__, values.dtype)


def has_host_copy(array):
    return any(part._npy_value is not None for part in (array, *(shard.data for shard in array.addressable_shards)))


def attempt(call):
    try:
        call()
    except (TypeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"


with scenario("jax") as facts, Summary("log") as summary:
    arrays = {name: spread(VALUES, spec) for name, spec in SPECS.items()}
    for name, array in arrays.items():
        summary.reduce_stats(name, array, 0)
        summary.reduce_stats(f"replicated/{name}", array, 0, replicated=True)
    summary.reduce_stats("held", Parameter(), 0)
    summary.reduce_stats("list", [arrays["both"], arrays["copies"]], 0)
    summary.reduce_stats("bfloat16", spread(VALUES.astype(jax.numpy.bfloat16), SPECS["both"]), 0)
    summary.reduce_stats("complex", spread(VALUES * (3 + 4j), SPECS["both"]), 0)
    summary.reduce_stats("empty", spread(VALUES[:0], P(None, "device")), 0)
    summary.reduce_stats("on one process", spread(VALUES, P("d"), Mesh(jax.devices()[2:], ("d",))), 0)

    # What lies on one process's devices is that rank's own, however each rank has laid it out.
    local = spread(VALUES, P("device") if rank else P(), own)
    summary.reduce_stats("local", local, 0)
    summary.reduce_stats("replicated/local", local, 0, replicated=True)
    summary.reduce_stats("single", jax.numpy.asarray(VALUES + rank), 0)
    summary.reduce_stats("replicated/single", jax.numpy.asarray(VALUES), 0, replicated=True)

    five = spread(np.array(5, np.int32), P())
    summary.reduce_scalar("scalar", five, five)
    summary.reduce_scalar_all("each", five, 0)
    summary.reduce_mean("weighted", rank, 0, weight=five if rank else 15)
    summary.sum_reduce_scalar("sum/copies", five, 0)
    summary.sum_reduce_scalar("sum/shards", spread(np.array([3, 4], np.int32), P("process")), 0)
    summary.sum_reduce_scalar("sum/single", jax.numpy.asarray(5), 0)

    batch = np.arange(1, 17, dtype=np.uint8).reshape(4, 2, 2)
    for name, spec in (("batch", P(("process", "device"))), ("halves", P("process", "device")), ("copies", P())):
        arrays[f"images/{name}"] = spread(batch, spec)
        summary.reduce_image(f"images/{name}", arrays[f"images/{name}"], 0, layout="NHW")
    summary.reduce_image("images/first", arrays["images/batch"], 0, layout="NHW", max_images=1)
    summary.reduce_image("images/scale", jax.numpy.asarray([[300, 380 if rank else 301]]), 0)
    facts["seen"] = np.load(TensorInspector(arrays["interleaved"]).dump_to_file("x", "dumps")).tolist()

    with Summary(f"self{rank}", "self") as alone:
        alone.reduce_stats("columns", arrays["columns"], 0)
        alone.reduce_stats("rows", arrays["rows"], 0)
        alone.sum_reduce_scalar("five", five, 0)

    with SummaryWriter(f"default{rank}") as writer:
        names = ("rows", "interleaved", "columns", "copies")
        facts["parts"] = [attempt(lambda name=name: writer.add_histogram(name, arrays[name], 0)) for name in names]

    arrays["local"] = local
    arrays["int4"] = spread(np.arange(4).astype(jax.numpy.int4), P("process"))  # Even a CPU must copy these.
    summary.reduce_stats("int4", arrays["int4"], 0)
    facts["host copies"] = [name for name, array in arrays.items() if has_host_copy(array)]

    deleted = spread(VALUES, SPECS["both"])
    deleted.delete()
    explicit = Mesh(jax.local_devices(), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))
    terms = [jax.device_put(np.ones(2), device) for device in jax.local_devices()]
    unreduced = jax.make_array_from_single_device_arrays((2,), NamedSharding(explicit, P(unreduced={"d"})), terms)
    facts["refusals"] = [
        attempt(lambda: jax.jit(lambda x: summary.reduce_mean("bad", x, 0))(1.0)),
        attempt(lambda: jax.grad(lambda x: summary.reduce_scalar("bad", x, 0))(1.0)),
        attempt(lambda: summary.reduce_mean("bad", deleted, 0)),
        attempt(lambda: summary.reduce_mean("bad", unreduced, 0)),
        attempt(lambda: summary.reduce_mean("bad", jax.random.key(0), 0)),
        attempt(lambda: summary.reduce_mean("bad", spread(VALUES * 1j, P()), 0)),
        attempt(lambda: summary.reduce_mean("bad", [arrays["both"], five], 0)),
    ]
    constant = jax.numpy.asarray(VALUES)
    jax.jit(lambda: summary.reduce_stats("replicated/closed over", constant, 0, replicated=True))()
jax.distributed.shutdown()
