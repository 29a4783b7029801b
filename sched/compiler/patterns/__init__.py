"""Recognises spelled-out ops that have a kernel of their own, and regroups work for speed."""

from collections.abc import Mapping

from clsched.compiler.fold import without_repeats
from clsched.compiler.patterns.activations import gelu, silu
from clsched.compiler.patterns.attention import attention
from clsched.compiler.patterns.concats import nest_concats
from clsched.compiler.patterns.lookups import joined_lookups, summed_lookups
from clsched.compiler.patterns.norms import normalisation
from clsched.compiler.patterns.products import merge_siblings, unflattened_product
from clsched.compiler.patterns.rolls import rolled
from clsched.compiler.patterns.rotary import rotary_embedding
from clsched.compiler.patterns.softmax import softmax
from clsched.compiler.patterns.views import elementwise_before_views, fewer_views
from clsched.compiler.rewrite import Rule, rewrite
from clsched.graph import Call, Value


def recognise(outputs: Mapping[str, Value]) -> dict[str, Value]:
    spelled_out = (normalisation, softmax, gelu, silu, rotary_embedding, attention)
    gathers = (rolled, joined_lookups, summed_lookups)
    outputs = rewrite(outputs, _first(fewer_views, *spelled_out, *gathers))
    outputs = merge_siblings(nest_concats(without_repeats(outputs)))
    return rewrite(outputs, _first(fewer_views, unflattened_product, elementwise_before_views))


def _first(*rules: Rule) -> Rule:
    def rule(call: Call, uses: Mapping[Value, int]) -> Value | None:
        return next(filter(None, (each(call, uses) for each in rules)), None)

    return rule
