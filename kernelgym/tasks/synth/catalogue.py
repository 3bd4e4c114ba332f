"""The operators that synthesis composes. Adding one takes one entry in `CATALOGUE`.

An entry may use the constants in `composition.SETTINGS`, and these placeholders, which describe its input `x`:

    {c}            the number of channels or features
    {out}          a new number of channels or features, for the output
    {dim}          the axis of the channels
    {per_channel}  a shape with one value for each channel, which broadcasts over `x`
    {n}            the number of spatial axes
    {spatial}      the spatial axes
    {shape}        the whole shape
    {positions}    the shape without the channels
"""

from dataclasses import KW_ONLY, dataclass
from enum import Enum, Flag, auto
from functools import partial


class Layout(Enum):
    """The meaning of a tensor's axes. Every layout has the batch axis first."""

    ROWS = auto()  # features
    SEQUENCE = auto()  # positions, features
    SIGNAL = auto()  # channels, length
    IMAGE = auto()  # channels, height, width
    VOLUME = auto()  # channels, depth, height, width
    REDUCED = auto()  # the channels are gone


class Fact(Flag):
    """A known property of a tensor's values.

    An operator refuses inputs with a fact that would make it, or the operator before it, pointless.
    """

    POSITIVE = auto()  # or rectified, so a ReLU would do nothing, or make the last rectifier pointless
    BOUNDED = auto()  # so a clamp would do nothing
    NORMALISED = auto()  # so a mean or a variance would be a constant
    SCALED = auto()  # by a constant, which a norm would undo
    SHIFTED = auto()  # by a constant, which a norm or a softmax would undo
    LARGE = auto()  # so an activation would saturate
    SMALL = auto()  # so anything added would drown it


POSITIVE, BOUNDED, NORMALISED, SCALED, SHIFTED, LARGE, SMALL = Fact
NOTHING, EVERYTHING, EXTREME = Fact(0), ~Fact(0), LARGE | SMALL

ANY = tuple(Layout)
ROWS, SEQUENCE = (Layout.ROWS,), (Layout.SEQUENCE,)
SPATIAL = (Layout.SIGNAL, Layout.IMAGE, Layout.VOLUME)
FEATURES = (*ROWS, *SEQUENCE)
CHANNELS = (*FEATURES, *SPATIAL)


@dataclass(frozen=True)
class Operator:
    """One entry of the catalogue: an operator's code, the inputs that it suits, and its cost."""

    family: str
    name: str
    code: str  # a module from `nn`, or lines that end in an expression of `x`
    _: KW_ONLY
    attribute: str = ""  # an attribute that `code` uses, as `name = value`
    inputs: tuple[str, ...] = ()  # further inputs, as `name = value`, or only a name for one of the shape of `x`
    on: tuple[Layout, ...] = CHANNELS  # the input layouts that it accepts
    to: Layout | None = None  # the result's layout, if it differs from the input's
    extent: str = "{}"  # the result's length along a spatial axis of this length
    work: str = "0"  # multiply-adds at each position; also used as an upper bound on the number of weights
    inner: str = "0"  # elements for each sample in an intermediate tensor, if that may exceed `x` and the result
    refuses: Fact = NOTHING  # it is never applied to an input with one of these facts
    keeps: Fact = NOTHING  # the input's facts that still hold for the result
    gives: Fact = NOTHING  # the facts that always hold for the result

    @property
    def projects(self) -> bool:
        """Whether the operator changes the number of channels."""
        return "{out}" in self.work


_activation = partial(Operator, "activation", on=ANY, refuses=EXTREME, keeps=BOUNDED | POSITIVE)
_rectifier = partial(_activation, refuses=EXTREME | POSITIVE, keeps=BOUNDED | SCALED, gives=POSITIVE)
_squash = partial(_activation, refuses=EXTREME | BOUNDED, gives=BOUNDED)
_arithmetic = partial(Operator, "arithmetic", refuses=EXTREME)
_reduction = partial(Operator, "reduction", to=Layout.REDUCED, refuses=NORMALISED, keeps=POSITIVE | SCALED | SHIFTED)
_spread = partial(_reduction, refuses=NORMALISED | SHIFTED, gives=POSITIVE | LARGE)
_extreme = partial(_reduction, refuses=BOUNDED | POSITIVE, gives=LARGE)
_norm = partial(Operator, "norm", refuses=NORMALISED | SCALED | SHIFTED | SMALL, gives=NORMALISED)
_softmax = partial(_norm, refuses=NORMALISED | SHIFTED | EXTREME, gives=NORMALISED | POSITIVE | BOUNDED | SMALL)
_pooling = partial(Operator, "pooling", on=SPATIAL, extent="{} // pool_size", keeps=EVERYTHING)
_global = partial(_pooling, to=Layout.ROWS)
_matmul = partial(Operator, "matmul", on=FEATURES, work="{c} * {out}", refuses=SMALL, keeps=BOUNDED | LARGE)
_convolution = partial(
    Operator, "convolution", on=SPATIAL, work="{c} * {out} * kernel_size**{n}", refuses=SMALL, keeps=BOUNDED | LARGE
)
_scan = partial(Operator, "scan", keeps=POSITIVE | SCALED, gives=LARGE)
_running = partial(_scan, refuses=BOUNDED | POSITIVE, keeps=SCALED | SHIFTED)
_attention = partial(
    Operator,
    "attention",
    on=SEQUENCE,
    work="2 * seq_len * {c}",
    inner="seq_len * max(num_heads * seq_len, 3 * {c})",
    refuses=EXTREME,
    gives=BOUNDED,
)
_loss = partial(Operator, "loss", inputs=("target",), to=Layout.REDUCED, refuses=EXTREME)

_SAME = "kernel_size, padding=kernel_size // 2"
_HEADS = "q, k, v = (t.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for t in (x, key, value))\n"
_KEYS = ("key", "value")
# A mean over a whole large batch is nearly the same for any input, so each position keeps its own loss.
_EACH = 'reduction="none").mean(dim={dim})'

CATALOGUE = (
    _rectifier("relu", "torch.relu(x)"),
    _rectifier("leaky_relu", "F.leaky_relu(x, self.negative_slope)"),
    _rectifier("elu", "F.elu(x)"),
    _rectifier("selu", "F.selu(x)"),
    _rectifier("abs", "torch.abs(x)"),
    _rectifier("squared_relu", "torch.relu(x).square()"),
    _activation("gelu", "F.gelu(x)"),
    _activation("silu", "F.silu(x)"),
    _activation("mish", "F.mish(x)"),
    _activation("hardswish", "F.hardswish(x)"),
    _activation("softplus", "F.softplus(x)", gives=POSITIVE),
    _activation("tanhshrink", "F.tanhshrink(x)", refuses=EXTREME | BOUNDED),
    _activation("log_sigmoid", "F.logsigmoid(x)", gives=LARGE),
    _activation("sin", "torch.sin(x)", keeps=NOTHING, gives=BOUNDED),
    _activation("cos", "torch.cos(x)", refuses=EXTREME | BOUNDED | POSITIVE, gives=BOUNDED | POSITIVE),
    _squash("sigmoid", "torch.sigmoid(x)", gives=BOUNDED | POSITIVE),
    _squash("hardsigmoid", "F.hardsigmoid(x)", gives=BOUNDED | POSITIVE),
    _squash("tanh", "torch.tanh(x)"),
    _squash("softsign", "F.softsign(x)"),
    _squash("erf", "torch.erf(x)"),
    _squash("clamp", "torch.clamp(x, -self.limit, self.limit)", refuses=EXTREME | BOUNDED | POSITIVE),
    _arithmetic("scale", "x * self.scale_factor", on=ANY, refuses=SCALED, keeps=EVERYTHING, gives=SCALED),
    _arithmetic("shift", "x - self.offset", on=ANY, refuses=SHIFTED | SMALL, keeps=~POSITIVE, gives=SHIFTED),
    _arithmetic(
        "bias",
        "x + self.bias",
        attribute="bias = nn.Parameter(torch.randn({per_channel}))",
        keeps=NORMALISED,
        gives=SHIFTED,
    ),
    _arithmetic("gain", "x * self.gain", attribute="gain = nn.Parameter(torch.randn({per_channel}))", gives=SCALED),
    _arithmetic("residual", "x + residual", inputs=("residual",), on=ANY),
    _arithmetic("multiply", "x * factor", inputs=("factor",), on=ANY, refuses=NOTHING, keeps=EXTREME | SCALED),
    _arithmetic("maximum", "torch.maximum(x, floor)", inputs=("floor",)),
    _arithmetic("lerp", "torch.lerp(x, end, self.blend)", inputs=("end",)),
    _arithmetic("swiglu", "F.silu(x) * up", inputs=("up",)),
    _arithmetic("sigmoid_gate", "x * torch.sigmoid(gate)", inputs=("gate",), keeps=POSITIVE | BOUNDED | SCALED),
    _arithmetic("mask", "x.masked_fill(mask, 0.0)", inputs=("mask = torch.rand({shape}) < 0.3",), keeps=~NORMALISED),
    _reduction("sum", "x.sum(dim={dim})", gives=LARGE),
    _reduction("mean", "x.mean(dim={dim})", keeps=EVERYTHING, gives=SMALL),
    _reduction("logsumexp", "torch.logsumexp(x, dim={dim})", refuses=NORMALISED | BOUNDED, gives=POSITIVE | LARGE),
    _reduction(
        "vector_norm", "torch.linalg.vector_norm(x, dim={dim})", refuses=NORMALISED | POSITIVE, gives=POSITIVE | LARGE
    ),
    _spread("var", "x.var(dim={dim})"),
    _spread("std", "x.std(dim={dim})"),
    _extreme("max", "x.amax(dim={dim})"),
    _extreme("min", "x.amin(dim={dim})"),
    _reduction("mean_over_sequence", "x.mean(dim=1)", on=SEQUENCE, to=Layout.ROWS, keeps=EVERYTHING, gives=BOUNDED),
    _extreme("max_over_sequence", "x.amax(dim=1)", on=SEQUENCE, to=Layout.ROWS, keeps=EVERYTHING, gives=POSITIVE),
    _norm("layer_norm", "nn.LayerNorm({c})", on=FEATURES),
    _norm("rms_norm", "nn.RMSNorm({c}, eps=1e-5)", on=FEATURES, keeps=POSITIVE),
    _norm("group_norm", "nn.GroupNorm(num_groups, {c})", on=(*ROWS, *SPATIAL)),
    _norm("instance_norm", "nn.InstanceNorm{n}d({c}, affine=True)", on=SPATIAL),
    _norm("batch_norm", "nn.BatchNorm{n}d({c})", on=(*ROWS, *SPATIAL), keeps=EVERYTHING, gives=NOTHING),
    _norm("l2_normalise", "F.normalize(x, dim={dim})", keeps=POSITIVE, gives=NORMALISED | BOUNDED | SMALL),
    _softmax("softmax", "torch.softmax(x, dim={dim})"),
    _softmax("softmin", "F.softmin(x, dim={dim})"),
    _softmax("log_softmax", "torch.log_softmax(x, dim={dim})", gives=NORMALISED | LARGE),
    _pooling("max_pool{n}d", "nn.MaxPool{n}d(pool_size)", gives=POSITIVE),
    _pooling("avg_pool{n}d", "nn.AvgPool{n}d(pool_size)", gives=BOUNDED),
    _pooling("lp_pool{n}d", "nn.LPPool{n}d(2, pool_size)", refuses=POSITIVE, keeps=~BOUNDED, gives=POSITIVE),
    _global("global_avg_pool", "x.mean(dim={spatial})", refuses=NORMALISED, gives=BOUNDED | SMALL),
    _global("global_max_pool", "x.amax(dim={spatial})", refuses=BOUNDED | POSITIVE, gives=POSITIVE | LARGE),
    _matmul("linear", "nn.Linear({c}, {out})"),
    _matmul("matmul", "x @ self.weight", attribute="weight = nn.Parameter(torch.randn({c}, {out}) / {c}**0.5)"),
    _matmul(
        "bmm",
        "torch.bmm(x, y)",
        inputs=("y = torch.randn(batch_size, {c}, {out}) / {c}**0.5",),
        on=SEQUENCE,
        inner="{c} * {out}",
    ),
    _matmul("matmul_transposed", "x @ other.T", inputs=("other = torch.randn({out}, {c}) / {c}**0.5",)),
    _matmul(
        "glu",
        "F.glu(self.proj(x))",
        attribute="proj = nn.Linear({c}, 2 * {out})",
        work="2 * {c} * {out}",
        on=ROWS,
        inner="2 * {out}",
    ),
    _convolution("conv{n}d", "nn.Conv{n}d({c}, {out}, " + _SAME + ")"),
    _convolution("pointwise_conv{n}d", "nn.Conv{n}d({c}, {out}, kernel_size=1)", work="{c} * {out}"),
    _convolution(
        "strided_conv{n}d", "nn.Conv{n}d({c}, {out}, " + _SAME + ", stride=stride)", extent="(({} - 1) // stride + 1)"
    ),
    _convolution("dilated_conv{n}d", 'nn.Conv{n}d({c}, {out}, kernel_size, padding="same", dilation=dilation)'),
    _convolution(
        "grouped_conv{n}d",
        "nn.Conv{n}d({c}, {out}, " + _SAME + ", groups=num_groups)",
        work="{c} * {out} * kernel_size**{n} // num_groups",
    ),
    _convolution(
        "depthwise_conv{n}d", "nn.Conv{n}d({c}, {c}, " + _SAME + ", groups={c})", work="{c} * kernel_size**{n}"
    ),
    _convolution(
        "conv_transpose{n}d",
        "nn.ConvTranspose{n}d({c}, {out}, kernel_size, stride=stride)",
        extent="(({} - 1) * stride + kernel_size)",
        gives=BOUNDED,
    ),
    _scan("cumsum", "torch.cumsum(x, dim=-1)"),
    _scan("reverse_cumsum", "torch.cumsum(x.flip(-1), dim=-1).flip(-1)"),
    _scan("logcumsumexp", "torch.logcumsumexp(x, dim=-1)", refuses=SMALL, keeps=SHIFTED, gives=POSITIVE | LARGE),
    _running("cummax", "torch.cummax(x, dim=-1).values", gives=POSITIVE | LARGE),
    _running("cummin", "torch.cummin(x, dim=-1).values"),
    _attention("attention", "F.scaled_dot_product_attention(x, key, value)", inputs=_KEYS),
    _attention(
        "causal_attention",
        _HEADS + "F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)",
        inputs=_KEYS,
    ),
    _attention(
        "biased_attention",
        _HEADS + "F.scaled_dot_product_attention(q, k, v, attn_mask=score_bias).transpose(1, 2).flatten(2)",
        inputs=(*_KEYS, "score_bias = torch.randn(seq_len, seq_len)"),
    ),
    _attention(
        "self_attention",
        "self.attention(x, x, x, need_weights=False)[0]",
        attribute="attention = nn.MultiheadAttention({c}, num_heads, batch_first=True)",
        work="2 * seq_len * {c} + 4 * {c} * {c}",
    ),
    _attention(
        "linear_attention",
        "context = torch.softmax(key, dim=1).transpose(1, 2) @ value\ntorch.softmax(x, dim=-1) @ context",
        inputs=_KEYS,
        work="2 * {c} * {c}",
        inner="{c} * {c}",
        refuses=EXTREME | SHIFTED,
        gives=BOUNDED | SMALL,
    ),
    _loss("mse_loss", "F.mse_loss(x, target, " + _EACH),
    _loss("l1_loss", "F.l1_loss(x, target, " + _EACH),
    _loss("huber_loss", "F.huber_loss(x, target, " + _EACH),
    _loss(
        "binary_cross_entropy",
        "F.binary_cross_entropy_with_logits(x, target, " + _EACH,
        inputs=("target = torch.randint(2, ({shape})).float()",),
    ),
    _loss(
        "cross_entropy",
        'F.cross_entropy(x, labels, reduction="none")',
        inputs=("labels = torch.randint({c}, ({positions}))",),
        on=(*ROWS, *SPATIAL),
        refuses=EXTREME | SHIFTED,
    ),
    _loss(
        "kl_div",
        'F.kl_div(x.log_softmax(dim={dim}), target.softmax(dim={dim}), reduction="none").sum(dim={dim})',
        refuses=EXTREME | SHIFTED,
    ),
    _loss("cosine_loss", "1 - F.cosine_similarity(x, target, dim={dim})", refuses=SCALED | NORMALISED | SMALL),
    _loss(
        "triplet_loss",
        'F.triplet_margin_loss(x, positive, negative, reduction="none")',
        inputs=("positive", "negative"),
        on=FEATURES,
    ),
)
