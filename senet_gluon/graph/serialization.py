"""A graph as the contents of MXNet's symbol and .params files."""

import tempfile
from pathlib import Path

from senet_gluon.graph.ir import Graph, Shape
from senet_gluon.runtime import mx


def serialize(graph: Graph) -> list[bytes]:
    symbol = graph.to_symbol()
    statistics = set(symbol.list_auxiliary_states())
    arrays = {
        f"{'aux' if name in statistics else 'arg'}:{name}": mx.nd.array(value, mx.cpu(), value.dtype)
        for name, value in graph.get_parameters().items()
    }
    # MXNet writes only to files, and can report success on a full disk: so read it back.
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "params")
        mx.nd.save(str(path), arrays)
        content = path.read_bytes()
        try:
            mx.nd.load_frombuffer(content)
        except mx.MXNetError as error:
            raise OSError(f"No space left in the temporary directory {path.parent.parent}") from error
    return [symbol.tojson().encode(), content]


def deserialize(contents: list[bytes], input_shape: Shape) -> Graph:
    symbol, params = contents
    arrays = {key.partition(":")[2]: value.asnumpy() for key, value in mx.nd.load_frombuffer(params).items()}
    return Graph.from_symbol(mx.sym.load_json(symbol.decode()), arrays, input_shape)
