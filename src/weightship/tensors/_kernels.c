/* Three loops over 16-bit floats that take NumPy several passes each. See kernels.py. */

#define Py_LIMITED_API 0x030B0000 /* One build serves Python 3.11 and later. */
#include <Python.h>
#include <stdint.h>
#include <string.h>

/* The build is optional, so failing it leaves the work to NumPy. */
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "-ffast-math would turn NaNs into numbers, and flush the smallest values to zero."
#endif

/* With glibc, the loader picks the widest vectors that the processor has. */
#if !defined(__x86_64__) || !defined(__GLIBC__)
#define VECTORISED
#elif __GNUC__ >= 12
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#endif

static inline float widened(uint16_t bfloat16) {
    uint32_t bits = (uint32_t)bfloat16 << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* To the nearest bfloat16, and ties to even. The carry could make a number of a NaN. */
static inline uint16_t rounded(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits += 0x7FFF + ((bits >> 16) & 1);
    return (value == value ? bits : 0x7FC00000) >> 16;
}

VECTORISED static void add_and_round_loop(
    uint16_t *sums, const uint16_t *values, const float *addend, size_t count
) {
    for (size_t i = 0; i < count; i++) sums[i] = rounded(widened(values[i]) + addend[i]);
}

VECTORISED static void add_rows_loop(
    double *total, const uint16_t *rows, size_t height, size_t width
) {
    for (size_t row = 0; row < height; row++)
        for (size_t i = 0; i < width; i++) total[i] += widened(rows[row * width + i]);
}

VECTORISED static int largest_magnitude_loop(const uint16_t *values, size_t count) {
    int16_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        int16_t magnitude = values[i] & 0x7FFF;
        largest = magnitude > largest ? magnitude : largest;
    }
    return largest;
}

static PyObject *add_and_round(PyObject *module, PyObject *arguments) {
    Py_buffer sums, values, addend;
    if (!PyArg_ParseTuple(arguments, "w*y*y*", &sums, &values, &addend)) return NULL;
    int fits = values.len == sums.len && addend.len == 2 * sums.len;
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        add_and_round_loop(sums.buf, values.buf, addend.buf, sums.len / sizeof(uint16_t));
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&sums);
    PyBuffer_Release(&values);
    PyBuffer_Release(&addend);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "The lengths differ.");
}

static PyObject *add_rows(PyObject *module, PyObject *arguments) {
    Py_buffer total, rows;
    if (!PyArg_ParseTuple(arguments, "w*y*", &total, &rows)) return NULL;
    size_t width = total.len / sizeof(double), count = rows.len / sizeof(uint16_t);
    int fits = width && count % width == 0;
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        add_rows_loop(total.buf, rows.buf, count / width, width);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&total);
    PyBuffer_Release(&rows);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "The rows are not whole.");
}

/* Over too soon to be worth giving up the interpreter lock for. */
static PyObject *largest_magnitude(PyObject *module, PyObject *arguments) {
    Py_buffer values;
    if (!PyArg_ParseTuple(arguments, "y*", &values)) return NULL;
    int largest = largest_magnitude_loop(values.buf, values.len / sizeof(uint16_t));
    PyBuffer_Release(&values);
    return PyLong_FromLong(largest);
}

static PyMethodDef functions[] = {
    {"add_and_round", add_and_round, METH_VARARGS,
     "(sums, values, addend): fills bfloat16 sums with bfloat16 values plus a float32 addend."},
    {"add_rows", add_rows, METH_VARARGS,
     "(total, rows): adds each bfloat16 row in turn to the float64 total."},
    {"largest_magnitude", largest_magnitude, METH_VARARGS,
     "(values): the highest bit pattern among 16-bit floats, sign aside."},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", .m_methods = functions};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModuleDef_Init(&definition); }
