// The line of Python that an op was called from.
#pragma once
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

// From Python's stable ABI. Declaring them here spares users Python's headers.
extern "C" {
int Py_IsInitialized();
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyGILState_GetThisThreadState();
void* PyInterpreterState_Get();
void* PyInterpreterState_ThreadHead(void*);
void* PyThreadState_Next(void*);
void* PyThreadState_GetFrame(void*);
void* PyFrame_GetBack(void*);
void* PyFrame_GetCode(void*);
int PyFrame_GetLineNumber(void*);
void* PyObject_GetAttrString(void*, const char*);
void* PyUnicode_EncodeFSDefault(void*);
const char* PyBytes_AsString(void*);
void Py_IncRef(void*);
void Py_DecRef(void*);
}

namespace emulated {

struct Place {
  const char *file = "", *function = "";
  int line = 0;
  bool in_backward = false;  // in autograd's C++, on behalf of that line
};

// Parts of "path:function", and whether such frames only pass a call on. The first that fits
// decides.
inline auto& frame_rules = *new std::vector<std::pair<std::string, bool>>;

// Needs the GIL, which guards the table.
inline const char* interned(const std::string& text) {
  static auto& known = *new std::unordered_set<std::string>;
  return known.insert(text).first->c_str();
}

inline const char* text_of(void* code, const char* attribute) {
  void* text = PyObject_GetAttrString(code, attribute);
  void* bytes = PyUnicode_EncodeFSDefault(text);
  const char* kept = interned(bytes ? PyBytes_AsString(bytes) : "");
  Py_DecRef(text), Py_DecRef(bytes);
  return kept;
}

// Without a line. Its file is empty if its frames are passed over.
inline Place place_of_code(void* code) {
  static auto& known = *new std::unordered_map<void*, Place>;
  if (auto found = known.find(code); found != known.end()) return found->second;
  Py_IncRef(code);  // so that no other gets its address
  Place place{text_of(code, "co_filename"), text_of(code, "co_name")};
  const std::string name = std::string(place.file) + ":" + place.function;
  for (const auto& [part, is_passed_over] : frame_rules)
    if (name.find(part) != std::string::npos) return known[code] = is_passed_over ? Place() : place;
  return known[code] = place;
}

inline Place place_in_thread(void* thread) {
  Place place;
  for (void* frame = PyThreadState_GetFrame(thread); frame;) {
    void* code = PyFrame_GetCode(frame);
    place = place_of_code(code);
    if (*place.file) place.line = PyFrame_GetLineNumber(frame);
    void* caller = *place.file ? nullptr : PyFrame_GetBack(frame);
    Py_DecRef(code), Py_DecRef(frame);
    frame = caller;
  }
  return place;
}

// What is done, and where. It must not be called under `state_lock`.
struct Call {
  const char* op = "";
  Place place;

  static Call here(const std::string& op) {
    if (!Py_IsInitialized() || !PyGILState_GetThisThreadState()) return {};
    const int gil = PyGILState_Ensure();
    Call call{interned(op), place_in_thread(PyGILState_GetThisThreadState())};
    if (!*call.place.file) {  // autograd's threads work for the main one, which is the oldest
      void* oldest = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
      while (void* older = PyThreadState_Next(oldest)) oldest = older;
      call.place = place_in_thread(oldest);
      call.place.in_backward = true;
    }
    PyGILState_Release(gil);
    return call;
  }
};

}  // namespace emulated
