"""What the mock has of CuPy: names, each with the keywords that it takes.

To use more of CuPy in the library, add it here. `tests/test_cupy.py` checks that it exists.
"""

SHARED_WITH_NUMPY = """
    bool_ broadcast_shapes dtype e finfo float16 float32 float64 floating generic iinfo inf int8
    int16 int32 int64 integer intp issubdtype nan newaxis pi promote_types uint8 uint16 uint32
    uint64
"""

UFUNCS = """
    abs absolute add bitwise_and bitwise_or bitwise_xor ceil copysign cos divide equal exp expm1
    floor floor_divide fmax fmin frexp greater greater_equal hypot invert isfinite isinf isnan ldexp
    left_shift less less_equal log log1p log2 logaddexp logical_and logical_not logical_or
    logical_xor maximum minimum multiply negative not_equal positive power reciprocal remainder
    right_shift rint sign signbit sin sqrt square subtract tanh true_divide
"""
UFUNC_KEYWORDS = "out dtype casting"
UFUNCS_WITH_AT = "add maximum minimum"

FUNCTIONS = {
    "all": "axis out keepdims",
    "allclose": "rtol atol equal_nan",
    "any": "axis out keepdims",
    "arange": "stop step dtype",
    "argmax": "axis out keepdims",
    "argmin": "axis out keepdims",
    "argsort": "axis kind",
    "array": "dtype copy order ndmin",
    "array_equal": "equal_nan",
    "asarray": "dtype order",
    "ascontiguousarray": "dtype",
    "asfortranarray": "dtype",
    "bincount": "weights minlength",
    "broadcast_arrays": "",
    "broadcast_to": "shape",
    "clip": "a_min a_max out",
    "concatenate": "axis out dtype",
    "copy": "order",
    "copyto": "casting where",
    "count_nonzero": "axis",
    "cumprod": "axis dtype out",
    "cumsum": "axis dtype out",
    "diag": "k",
    "diagonal": "offset axis1 axis2",
    "diff": "n axis",
    "dot": "out",
    "einsum": "dtype optimize",
    "empty": "dtype order",
    "empty_like": "dtype order shape",
    "expand_dims": "axis",
    "eye": "M k dtype",
    "fft.irfft": "n axis",
    "fft.rfft": "n axis",
    "flatnonzero": "",
    "flip": "axis",
    "full": "fill_value dtype order",
    "full_like": "fill_value dtype order shape",
    "hstack": "",
    "isclose": "rtol atol equal_nan",
    "kron": "",
    "lib.stride_tricks.as_strided": "shape strides",
    "lib.stride_tricks.sliding_window_view": "window_shape axis",
    "linalg.inv": "",
    "linalg.norm": "ord axis keepdims",
    "linalg.solve": "",
    "linspace": "num endpoint dtype",
    "matmul": "out dtype",
    "max": "axis out keepdims",
    "may_share_memory": "",
    "mean": "axis dtype out keepdims",
    "min": "axis out keepdims",
    "moveaxis": "source destination",
    "nan_to_num": "nan posinf neginf",
    "ndim": "",
    "nonzero": "",
    "ones": "dtype order",
    "ones_like": "dtype order shape",
    "outer": "out",
    "pad": "pad_width mode constant_values",
    "partition": "kth axis",
    "prod": "axis dtype out keepdims",
    "put_along_axis": "axis",
    "quantile": "axis keepdims",
    "ravel": "order",
    "repeat": "repeats axis",
    "reshape": "order",
    "result_type": "",
    "roll": "shift axis",
    "searchsorted": "side",
    "shape": "",
    "shares_memory": "",
    "sort": "axis",
    "split": "axis",
    "squeeze": "axis",
    "stack": "axis out",
    "std": "axis dtype ddof keepdims",
    "sum": "axis dtype out keepdims",
    "swapaxes": "",
    "take": "axis out",
    "take_along_axis": "axis",
    "tensordot": "axes",
    "tile": "reps",
    "transpose": "axes",
    "tril": "k",
    "triu": "k",
    "unique": "return_inverse return_counts",
    "var": "axis dtype ddof keepdims",
    "vdot": "",
    "vstack": "",
    "where": "",
    "zeros": "dtype order",
    "zeros_like": "dtype order shape",
}

ATTRIBUTES = "T dtype itemsize mT nbytes ndim shape size strides"
FLAGS = "c_contiguous f_contiguous owndata"
METHODS = {
    "all": "axis out keepdims",
    "any": "axis out keepdims",
    "argmax": "axis out keepdims",
    "argmin": "axis out keepdims",
    "argsort": "axis",
    "astype": "dtype order copy",
    "clip": "min max out",
    "copy": "order",
    "cumsum": "axis dtype out",
    "diagonal": "offset axis1 axis2",
    "dot": "out",
    "fill": "",
    "flatten": "order",
    "max": "axis out keepdims",
    "mean": "axis dtype out keepdims",
    "min": "axis out keepdims",
    "nonzero": "",
    "prod": "axis dtype out keepdims",
    "ravel": "order",
    "repeat": "axis",
    "reshape": "order",
    "round": "decimals out",
    "squeeze": "axis",
    "std": "axis dtype ddof keepdims",
    "sum": "axis dtype out keepdims",
    "swapaxes": "",
    "take": "axis out",
    "transpose": "",
    "var": "axis dtype ddof keepdims",
    "view": "dtype",
}

SPARSE_FORMATS = "coo csc csr"
SPARSE_FUNCTIONS = {
    "bmat": "format dtype",
    "diags": "offsets shape format dtype",
    "eye": "n k dtype format",
    "hstack": "format dtype",
    "identity": "dtype format",
    "kron": "format",
    "vstack": "format dtype",
}
SPARSE_ATTRIBUTES = "T col data dtype format indices indptr ndim nnz row shape"
SPARSE_METHODS = {
    "astype": "",
    "copy": "",
    "diagonal": "k",
    "eliminate_zeros": "",
    "multiply": "",
    "sort_indices": "",
    "sum_duplicates": "",
    "toarray": "order",
    "tocoo": "copy",
    "tocsc": "copy",
    "tocsr": "copy",
    "transpose": "copy",
}
