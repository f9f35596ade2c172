"""What to try on the generation of an ONNX decoder: a prefill in chunks, fewer logits, and a narrower cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from floodmark.advice.change import Change, chunk_lengths, with_edit
from floodmark.analysis import Analysis
from floodmark.frontends.onnx.edits import HalveCache, KeepLastToken, heads
from floodmark.frontends.onnx.file import OnnxFile
from floodmark.frontends.onnx.source import OnnxSource
from floodmark.frontends.tracing.generation import PrefillInChunks

_CHUNKS = """\
# feed: what you would pass to session.run for the whole prompt
inputs, outputs = [x.name for x in session.get_inputs()], [y.name for y in session.get_outputs()]
pasts, presents = {pasts}, {presents}
part = dict(feed)
for end in range({tokens}, feed[{first!r}].shape[1] + {tokens}, {tokens}):
    part.update({{name: feed[name][:, end - {tokens} : end] for name in {cut!r}}})
    part.update({{name: feed[name][:, :end] for name in {grown!r}}})
    results = None  # lets go of the last chunk's logits
    results = dict(zip(outputs, session.run(None, part)))
    part.update(zip(pasts, map(results.get, presents)))"""

_LAST_TOKEN = """\
import onnx

model = onnx.load("model.onnx")
bounds = {{"last_token_starts": -1, "last_token_ends": 2**62, "last_token_axes": 1}}
model.graph.initializer.extend(onnx.helper.make_tensor(name, 7, [1], [n]) for name, n in bounds.items())
for graph in [model.graph, *(a.g for node in model.graph.node for a in node.attribute if a.g.node)]:
    for at, node in enumerate(list(graph.node)):
        if node.output[0] in {heads!r} and node.op_type != "If":
            name = node.output[0] + "/last_token"
            graph.node.insert(at, onnx.helper.make_node("Slice", [node.input[0], *bounds], [name]))
            graph.node[at + 1].input[0] = name
    del graph.value_info[:]
    if len(dims := graph.output[0].type.tensor_type.shape.dim) == 3:
        dims[1].dim_value = 1
onnx.save(model, "smaller.onnx"{saving})"""

_HALF_CACHE = """\
import onnx

model = onnx.load("model.onnx")
inputs, outputs = list(model.graph.input), list(model.graph.output)
pasts, presents = {pasts}, {presents}
wide = {{x.name: x.name + "/float32" for x in pasts + presents}}
for node in (nodes := list(model.graph.node)):
    node.input[:], node.output[:] = ([wide.get(name, name) for name in names] for names in (node.input, node.output))
for x, y in zip(pasts[::-1], presents[::-1]):  # the runtime starts from the last, so each layer is narrowed in turn
    nodes.insert(0, onnx.helper.make_node("Cast", [x.name], [wide[x.name]], to=onnx.TensorProto.FLOAT))
    nodes.append(onnx.helper.make_node("Cast", [wide[y.name]], [y.name], to=onnx.TensorProto.FLOAT16))
for value in pasts + presents:
    value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
graph = onnx.helper.make_graph(nodes, model.graph.name, inputs, outputs, model.graph.initializer)
model.graph.CopyFrom(graph)
onnx.save(model, "smaller.onnx"{saving})"""

WITH_EXTERNAL_DATA = ', save_as_external_data=True, location="smaller.onnx.data"'


def changes(source: OnnxSource, analysis: Analysis) -> Iterator[Change]:
    decoder = next(file for file in source.files if file.caches)
    saving = WITH_EXTERNAL_DATA * bool(decoder.model.external)
    if found := [node.outputs[0].partition("#")[0] for _, node in heads(decoder.model.net)]:
        code = _LAST_TOKEN.format(heads=tuple(dict.fromkeys(found)), saving=saving)
        title, edit = "Compute logits for the last token only", KeepLastToken((decoder.name,))
        yield Change("logits", title, "none: it is faster too", 0, of_file(code, decoder, source), with_edit(edit))
    if len(source.files) > 1 or decoder.switch:
        return
    for tokens in chunk_lengths(analysis.step.tokens.prompt) if not decoder.lengths.tokens else ():
        if chunked := _chunks_code(decoder, tokens, source.deployment.is_genai):
            title, cost = f"Prefill in chunks of {tokens:,} tokens", "a little slower: several runs for the prompt"
            yield Change("prefill", title, cost, 1, chunked, with_edit(PrefillInChunks(tokens)))
    types = {decoder.model.declared[cache.past].dtype for cache in decoder.caches}
    if types == {"float32"} and not source.deployment.is_genai:
        yield Change(
            "cache",
            "Keep the cache in float16",
            "changes the model's results slightly, and is slower: each step converts the cache",
            2,
            _HALF_CACHE.format(**_cache_lists(decoder), saving=saving),
            with_edit(HalveCache((decoder.name,))),
        )


def of_file(code: str, file: OnnxFile, source: OnnxSource) -> str:
    """In a folder, says which file is meant."""
    return f"# model.onnx stands for {file.name!r}\n{code}" if len(source.files) > 1 else code


def _chunks_code(decoder: OnnxFile, tokens: int, is_genai: bool) -> str | None:
    if is_genai:
        return f"# params = onnxruntime_genai.GeneratorParams(model)\nparams.set_search_options(chunk_size={tokens})"
    lengths, pasts = decoder.lengths, {cache.past for cache in decoder.caches}
    others = {name: axes for name, axes in decoder.axes.items() if name not in pasts}
    cut, grown = ([n for n, axes in others.items() if axes[1:2] and axes[1] in x] for x in (lengths.new, lengths.total))
    if not cut or len(cut) + len(grown) < len(others):
        return None
    return _CHUNKS.format(**_cache_lists(decoder), tokens=tokens, first=cut[0], cut=cut, grown=grown)


def _cache_lists(decoder: OnnxFile) -> dict[str, str]:
    net = decoder.model.net
    return {
        "pasts": _picked("inputs", [net.inputs.index(cache.past) for cache in decoder.caches]),
        "presents": _picked("outputs", [net.outputs.index(cache.present) for cache in decoder.caches]),
    }


def _picked(name: str, places: Sequence[int]) -> str:
    if list(places) == list(range(places[0], places[-1] + 1)):
        return f"{name}[{places[0]}:{places[-1] + 1}]"
    return f"[{name}[at] for at in {list(places)}]"
