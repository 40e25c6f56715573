// Sums up a Python call's arguments, so that a repeated call is recognised in one pass
// (workbench/runtime/fingerprint.py). Python needs 0.15 us a tensor for this, and a call of eight
// ranks has thirty of them.
//
// It uses CPython's stable ABI and DLPack's exchange table, declared here so that building it needs
// the headers of neither.

using i64 = long long;
struct PyObject;

extern "C" {
#pragma GCC visibility push(default)
extern PyObject PyList_Type, PyTuple_Type;
struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject*, PyObject* const*, long);
  int flags;
  const char* doc;
};
PyObject* PyBytes_FromStringAndSize(const void*, long);
void* PyCapsule_GetPointer(PyObject*, const char*);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject*, PyObject*);
int PyDict_Next(PyObject*, long*, PyObject**, PyObject**);
void PyErr_Clear();
int PyList_Append(PyObject*, PyObject*);
PyObject* PyList_AsTuple(PyObject*);
PyObject* PyList_GetItem(PyObject*, long);
PyObject* PyList_New(long);
long PyList_Size(PyObject*);
PyObject* PyObject_Type(PyObject*);
int PySet_Contains(PyObject*, PyObject*);
PyObject* PyTuple_GetItem(PyObject*, long);
PyObject* PyTuple_New(long);
long PyTuple_Size(PyObject*);
int PyType_IsSubtype(PyObject*, PyObject*);
void Py_DecRef(PyObject*);
void Py_IncRef(PyObject*);
#pragma GCC visibility pop
}

namespace {

struct DLTensor {
  char* data;
  int device[2], dimensions;
  unsigned dtype;
  const i64 *shape, *strides;
  unsigned long long byte_offset;
};

struct DLPackExchange {
  unsigned major, minor;
  void *older, *allocate, *export_owned, *import_owned;
  int (*view)(PyObject*, DLTensor*);
};

int (*view)(PyObject*, DLTensor*);
PyObject *tensor_type, *value_types;

constexpr int kMostWords = 4096, kMostTensors = 1024, kDeepest = 4;
// Each item starts with its tag, so different arguments never give the same words.
enum Tag { kValue, kSequence, kTensor, kTensorLikeTheLast, kSameTensor };

class Walk {
 public:
  Walk(PyObject* values, PyObject* tensors) : values(values), tensors(tensors) {}

  // False for what is not made of tensors, plain values, lists and tuples, or is too large.
  bool add(PyObject* item, int depth = 0) {
    PyObject* type = PyObject_Type(item);
    Py_DecRef(type);  // the item keeps it alive
    if (count + 2 > kMostWords) return false;
    if (type == tensor_type) return add_tensor(item);
    const bool is_list = type == &PyList_Type;
    if (!is_list && PySet_Contains(value_types, type) == 1) {
      put(kValue, i64(type));  // or True would pass for 1
      return PyList_Append(values, item) == 0;
    }
    if (is_list || PyType_IsSubtype(type, &PyTuple_Type)) {
      const long size = is_list ? PyList_Size(item) : PyTuple_Size(item);
      put(kSequence, size);
      words[count++] = i64(type);
      for (long place = 0; place < size; ++place) {
        PyObject* each = is_list ? PyList_GetItem(item, place) : PyTuple_GetItem(item, place);
        if (depth == kDeepest || !add(each, depth + 1)) return false;
      }
      return true;
    }
    return PyType_IsSubtype(type, tensor_type) && add_tensor(item);
  }

  PyObject* bytes() const { return PyBytes_FromStringAndSize(words, count * sizeof(i64)); }

 private:
  void put(Tag tag, i64 payload) { words[count++] = i64((unsigned long long)payload << 3 | tag); }

  bool add_tensor(PyObject* item) {
    for (int place = 0; place < distinct; ++place) {
      if (seen[place] != item) continue;
      put(kSameTensor, place);
      return true;
    }
    DLTensor tensor;
    if (distinct == kMostTensors || view(item, &tensor) != 0) return false;
    if (count + 3 + 2 * tensor.dimensions > kMostWords) return false;
    const bool alike = distinct > 0 && is_like_the_last(tensor);
    put(alike ? kTensorLikeTheLast : kTensor, i64(tensor.data) + tensor.byte_offset);
    if (!alike) {
      words[count++] = i64(tensor.device[0]) << 32 | unsigned(tensor.device[1]);
      words[count++] = i64(tensor.dimensions) << 32 | tensor.dtype;
      for (int axis = 0; axis < tensor.dimensions; ++axis) {
        words[count++] = tensor.shape[axis];
        words[count++] = tensor.strides[axis];
      }
    }
    last = tensor;
    seen[distinct++] = item;
    return PyList_Append(tensors, item) == 0;
  }

  bool is_like_the_last(const DLTensor& tensor) const {
    bool same = tensor.dimensions == last.dimensions && tensor.dtype == last.dtype &&
                tensor.device[0] == last.device[0] && tensor.device[1] == last.device[1];
    for (int axis = 0; same && axis < tensor.dimensions; ++axis)
      same = tensor.shape[axis] == last.shape[axis] && tensor.strides[axis] == last.strides[axis];
    return same;
  }

  PyObject *values, *tensors, *seen[kMostTensors];
  i64 words[kMostWords];
  int count = 0, distinct = 0;
  DLTensor last;
};

// fingerprint(arguments: tuple, options: dict, tensors: list) -> tuple. The first argument is the
// group, and is left out.
PyObject* fingerprint(PyObject*, PyObject* const* given, long) {
  PyObject* values = PyList_New(0);
  if (!values) return nullptr;
  Walk walk(values, given[2]);
  bool plain = true;
  const long positional = PyTuple_Size(given[0]);
  for (long place = 1; plain && place < positional; ++place)
    plain = walk.add(PyTuple_GetItem(given[0], place));
  PyObject *name, *value;
  // A name has no word, which tells it from a positional string.
  for (long place = 0; plain && PyDict_Next(given[1], &place, &name, &value);)
    plain = PyList_Append(values, name) == 0 && walk.add(value);

  PyObject* bytes = plain ? walk.bytes() : nullptr;
  plain = bytes && PyList_Append(values, bytes) == 0;
  PyErr_Clear();  // the call's own checks will say what is wrong with a tensor
  PyObject* key = plain ? PyList_AsTuple(values) : PyTuple_New(0);
  Py_DecRef(bytes);
  Py_DecRef(values);
  return key;
}

constexpr int kFastCall = 0x80;
PyMethodDef definition = {"fingerprint", fingerprint, kFastCall, nullptr};

}  // namespace

// The Python function, or () if torch's table is not of the version that is declared above.
extern "C" __attribute__((visibility("default"))) PyObject* wb_fingerprint(PyObject* capsule,
                                                                           PyObject* tensor,
                                                                           PyObject* values) {
  auto* exchange = (const DLPackExchange*)PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  PyErr_Clear();
  if (!exchange || exchange->major != 1 || !exchange->view) return PyTuple_New(0);
  Py_IncRef(tensor_type = tensor);
  Py_IncRef(value_types = values);
  view = exchange->view;
  return PyCFunction_NewEx(&definition, nullptr, nullptr);
}
