//! The torch dtypes whose records are plain arrays. Any other goes through torch itself.

#[derive(Debug, PartialEq, Eq)]
pub struct DType {
    /// As in `torch.<name>`.
    pub name: &'static str,
    pub size: u64,
    /// The typed storage class in its records; newer dtypes have none.
    pub(super) storage: Option<&'static str>,
    /// How many floats in an element have a sign bit that a lazy negation or conjugation can flip:
    /// 2 if complex, 1 for a float of 16 bits or more, and otherwise 0.
    pub(super) floats: u64,
}

const fn typed(name: &'static str, size: u64, floats: u64, storage: &'static str) -> DType {
    DType { name, size, storage: Some(storage), floats }
}

const fn untyped(name: &'static str, size: u64, floats: u64) -> DType {
    DType { name, size, storage: None, floats }
}

static ALL: &[DType] = &[
    typed("float32", 4, 1, "FloatStorage"),
    typed("bfloat16", 2, 1, "BFloat16Storage"),
    typed("float16", 2, 1, "HalfStorage"),
    typed("float64", 8, 1, "DoubleStorage"),
    typed("int64", 8, 0, "LongStorage"),
    typed("int32", 4, 0, "IntStorage"),
    typed("int16", 2, 0, "ShortStorage"),
    typed("int8", 1, 0, "CharStorage"),
    typed("uint8", 1, 0, "ByteStorage"),
    typed("bool", 1, 0, "BoolStorage"),
    typed("complex64", 8, 2, "ComplexFloatStorage"),
    typed("complex128", 16, 2, "ComplexDoubleStorage"),
    untyped("complex32", 4, 2),
    untyped("bcomplex32", 4, 2),
    untyped("uint16", 2, 0),
    untyped("uint32", 4, 0),
    untyped("uint64", 8, 0),
    untyped("float8_e4m3fn", 1, 0),
    untyped("float8_e4m3fnuz", 1, 0),
    untyped("float8_e5m2", 1, 0),
    untyped("float8_e5m2fnuz", 1, 0),
    untyped("float8_e5m3fnu", 1, 0),
    untyped("float8_e8m0fnu", 1, 0),
    untyped("float4_e2m1fn_x2", 1, 0),
    untyped("bits8", 1, 0),
    untyped("bits16", 2, 0),
    untyped("bits1x8", 1, 0),
    untyped("bits2x4", 1, 0),
    untyped("bits4x2", 1, 0),
];

/// The storage classes of quantized tensors, with their dtypes and the sizes of their elements.
const QUANTIZED: &[(&str, &str, u64)] = &[
    ("QInt8Storage", "qint8", 1),
    ("QUInt8Storage", "quint8", 1),
    ("QInt32Storage", "qint32", 4),
    ("QUInt4x2Storage", "quint4x2", 1),
    ("QUInt2x4Storage", "quint2x4", 1),
];

impl DType {
    /// No element is larger.
    pub const MAX_SIZE: u64 = 16;

    pub fn all() -> &'static [DType] {
        ALL
    }

    pub fn named(name: &str) -> Option<&'static DType> {
        ALL.iter().find(|dtype| dtype.name == name)
    }

    pub(super) fn of_storage(class: &str) -> Option<&'static DType> {
        ALL.iter().find(|dtype| dtype.storage == Some(class))
    }

    /// The name of a storage class's dtype, which may be one that only torch can decode.
    pub(super) fn storage_dtype(class: &str) -> Option<&'static str> {
        let quantized = || QUANTIZED.iter().find(|it| it.0 == class).map(|it| it.1);
        Self::of_storage(class).map(|dtype| dtype.name).or_else(quantized)
    }

    /// The size of the elements that a storage class counts.
    pub(super) fn storage_element(class: &str) -> Option<u64> {
        let quantized = || QUANTIZED.iter().find(|it| it.0 == class).map(|it| it.2);
        let untyped = (class == "UntypedStorage").then_some(1);
        Self::of_storage(class).map(|dtype| dtype.size).or_else(quantized).or(untyped)
    }
}
