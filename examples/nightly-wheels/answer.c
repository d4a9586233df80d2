#include <Python.h>

static PyModuleDef module = {PyModuleDef_HEAD_INIT, "answer"};

PyMODINIT_FUNC PyInit_answer(void) {
    PyObject *made = PyModule_Create(&module);
    if (made && PyModule_AddIntConstant(made, "ANSWER", 42) < 0) Py_CLEAR(made);
    return made;
}
