{% set suffix = width if width > 1 else "" %}
// Unlike fmax, it keeps a NaN.
INLINE float{{ suffix }} max_with_nan{{ width }}(float{{ suffix }} most, float{{ suffix }} x) {
    // All bits set is a NaN, and a NaN in `most` fails the comparison and stays.
    return as_float{{ suffix }}(as_int{{ suffix }}(x > most ? x : most) | {{ "-" if not suffix }}(x != x));
}
