"""Apply rules to a model until none applies, and keep the rules that make that safe.

No rule has to think of these: a node is absorbed only if nothing else reads it, whether another
node, a subgraph or the model's user; a weight is never changed, and not copied if it is shared;
a default that a caller may override is no constant; and outputs keep their names.

One sweep visits each node once, in order, inferring its facts and then offering it to the rules.
New nodes are visited at once, so that a few sweeps are enough and the time is about linear.
"""

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from onnxkiln.base.report import Rewrite
from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.fact import Unknown
from onnxkiln.graph.nodes import SOURCES, graphs, is_constant, is_used, source_names, subgraphs
from onnxkiln.graph.operators.schemas import studied_schema
from onnxkiln.graph.rewriting.duplicates import Duplicates
from onnxkiln.graph.rewriting.editor import (
    Editor,
    can_be_output,
    detach,
    drop_constant,
    is_dead,
    redirect_uses,
)
from onnxkiln.graph.rewriting.rule import Declined, Pass, Replacement, Rule, Site, freed_bytes
from onnxkiln.sizes.guards import ShapeError

# The driver does the work of these two itself, if they are among its passes.
REMOVE_DEAD = Pass("remove_dead", "Remove nodes and weights that no output needs", routine=True)
MERGE_DUPLICATES = Pass(
    "merge_duplicates", "Compute and store equal things once, but never random ones", routine=True
)

_MOST_SWEEPS = 12
_NATIVE_GROWTH = 4  # The native compiler's weights may grow this much, as int8 to float does.


class Driver:
    def __init__(self, model: ir.Model, passes: Sequence[Pass], *, portable: bool = True) -> None:
        self._model, self._passes, self._portable = model, passes, portable
        self._editor = Editor(model)
        self._prunes, self._merges = REMOVE_DEAD in passes, MERGE_DUPLICATES in passes
        self._rules: dict[str, list[tuple[Pass, Rule]]] = {}
        self._digests: dict[ir.Value, Hashable] = {}
        self._made: list[Rewrite] = []
        self._routine: dict[str, list[str]] = {}
        self._declined: dict[ir.Node, Rewrite] = {}
        self._changed = False
        self._spare_bytes = 0 if portable else _NATIVE_GROWTH * _weight_bytes(model)
        self.facts = Facts(model)

    def run(self) -> list[Rewrite]:
        """Rewrite the model in place. Returns what was made, and what is still declined."""
        for _ in range(_MOST_SWEEPS):
            self._changed, self._declined = False, {}
            self.facts = Facts(self._model)
            self._sweep(self._model.graph)
            if not self._changed:
                break
        routine = [Rewrite(name, tuple(nodes)) for name, nodes in self._routine.items()]
        return [*routine, *self._made, *self._declined.values()]

    def _sweep(self, graph: ir.Graph) -> None:
        duplicates = Duplicates(self.facts, self._digests)
        if self._prunes:
            for node in reversed(graph):
                if is_dead(node):
                    self._record(REMOVE_DEAD, self._editor.remove(node))
            for value in list(graph.initializers.values()):
                drop_constant(value)
        self._merge_constants(list(graph.initializers.values()), duplicates)
        waiting = list(graph)[::-1]
        while waiting:
            node = waiting.pop()
            if node.graph is not None:
                waiting += reversed(self._visit(node, duplicates))

    def _visit(self, node: ir.Node, duplicates: Duplicates) -> Sequence[ir.Node]:
        """Returns the nodes that took this one's place."""
        for inner in subgraphs(node):
            self._sweep(inner)
        self.facts.infer(node)
        for owner, rule in self._rules_for(node):
            site = Site(self.facts, self._portable)
            try:
                outcome = rule.propose(node, site)
            except (Unknown, ShapeError):
                outcome = None
            except (ValueError, TypeError, LookupError, ArithmeticError) as error:
                # Attributes or constants that do not fit the operator. Running it will name them.
                outcome = Declined(f"the node seems malformed: {error}")
            if isinstance(outcome, Replacement) and not _is_futile(node, outcome):
                outcome = self._objection(node, outcome, site) or outcome
                if isinstance(outcome, Replacement):
                    self._replace(owner, node, outcome, site)
                    self._merge_constants(site.constants, duplicates)
                    return site.nodes
            detach(site.nodes)
            if isinstance(outcome, Declined):
                self._declined.setdefault(node, Rewrite(owner.name, _names([node]), outcome.reason))
        earlier = duplicates.earlier_results(node) if self._merges else None
        if earlier is not None and not _is_futile(node, Replacement(earlier)):
            self._replace(MERGE_DUPLICATES, node, Replacement(earlier), Site(self.facts, True))
        return ()

    def _rules_for(self, node: ir.Node) -> Sequence[tuple[Pass, Rule]]:
        if node.op_type not in self._rules:
            self._rules[node.op_type] = [
                (owner, rule)
                for owner in self._passes
                for rule in owner.rules
                if node.op_type in rule.op_types or not rule.op_types
            ]
        # An attribute that the standard does not have could mean anything.
        known = None if node.domain else studied_schema(node.op_type, self.facts.opset)
        if known is None or not node.attributes.keys() <= known.attributes.keys():
            return ()
        return self._rules[node.op_type] if self.facts.opset >= 7 or not node.inputs else ()

    def _objection(self, node: ir.Node, replacement: Replacement, site: Site) -> Declined | None:
        for value in node.outputs[len(_values(replacement)) :]:
            if is_used(value):
                return Declined(f'its output "{value.name}" is used too')
        pattern = {node, *replacement.absorbs}
        for absorbed in replacement.absorbs:
            if absorbed.graph is not node.graph:
                return Declined(f'"{absorbed.name}" lies outside the subgraph')
            for value in absorbed.outputs if absorbed is not node else ():
                if value.is_graph_output():
                    return Declined(f'"{value.name}" is also an output of the graph')
                for user, _ in value.uses():
                    if user not in pattern:
                        where = "" if user.graph is node.graph else ", in a subgraph"
                        return Declined(f'"{value.name}" is also used by "{user.name}"{where}')
        # Constants that have a name were moved here, not made.
        added = sum(v.const_value.nbytes for v in site.constants if v.const_value and not v.name)
        if added > replacement.allowance:
            growth = added - freed_bytes([*pattern])
            if growth > replacement.allowance + self._spare_bytes:
                return Declined(f"a shared weight would be copied, adding {growth:,} bytes")
            self._spare_bytes -= min(max(growth, 0), self._spare_bytes)
        return None

    def _replace(self, owner: Pass, node: ir.Node, replacement: Replacement, site: Site) -> None:
        values = _values(replacement)
        absorbed = [each for each in replacement.absorbs if each is not node]
        sources = dict.fromkeys(name for each in (*absorbed, node) for name in source_names(each))
        for made in site.nodes:
            if not made.name:  # One with a name was moved here.
                made.meta[SOURCES] = sources
        # A new value takes the name of the one that it equals, and its node that of the old node.
        heirs = {value for value in values if value.name is None}
        maker = values[0].producer()
        if maker is not None and values[0] in heirs:
            maker.name = node.name
        self._editor.insert(node, site.nodes, site.constants)
        for old, new in zip(node.outputs, values, strict=False):
            if is_used(old):
                self._editor.redirect(old, new, rename=new in heirs and not old.is_graph_output())
                heirs.discard(new)
        self._record(owner, [*absorbed, node])
        self._editor.remove(node, cascade=self._prunes)
        while dead := [each for each in absorbed if each.graph is not None and is_dead(each)]:
            for each in dead:
                self._editor.remove(each, cascade=False)

    def _merge_constants(self, values: Sequence[ir.Value], duplicates: Duplicates) -> None:
        for value in values if self._merges else ():
            if is_constant(value) and not value.is_graph_output():
                earlier = duplicates.earlier_constant(value)
                if earlier is not None:
                    redirect_uses(value, earlier)
                    drop_constant(value)

    def _record(self, owner: Pass, nodes: Sequence[ir.Node]) -> None:
        self._changed = True
        if not owner.routine:
            names = _names(nodes)
            # A fusion that goes on to take in another node is still one fusion.
            last = self._made[-1] if self._made else None
            if last and last.name == owner.name and not set(last.nodes).isdisjoint(names):
                names = tuple(dict.fromkeys(self._made.pop().nodes + names))
            self._made.append(Rewrite(owner.name, names))
        elif names := _names([node for node in nodes if node.op_type != "Constant"]):
            self._routine.setdefault(owner.name, []).extend(names)


def _values(replacement: Replacement) -> Sequence[ir.Value]:
    values = replacement.values
    return [values] if isinstance(values, ir.Value) else values


def _is_futile(node: ir.Node, replacement: Replacement) -> bool:
    """An Identity that gives an output its name could only be replaced by another."""
    if node.op_type != "Identity" or not node.outputs[0].is_graph_output():
        return False
    assert node.graph is not None
    return not can_be_output(_values(replacement)[0], node.graph)


def _names(nodes: Sequence[ir.Node]) -> tuple[str, ...]:
    return tuple(node.name or "" for node in nodes)


def _weight_bytes(model: ir.Model) -> int:
    tensors = (tensor for graph in graphs(model.graph) for tensor in graph.initializers.tensors())
    return sum(tensor.nbytes for tensor in tensors if tensor.dtype != ir.DataType.STRING)
