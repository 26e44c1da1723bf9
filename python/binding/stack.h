// Reads the user's line and module off Python's stack, so that the program needs no hooks.
#pragma once

#include <freebench/host.h>
#include <pybind11/pybind11.h>

#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace freebench::python {

/// Use it with Python's lock held. locate() runs no Python code, so it cannot disturb a tracer or a compiler.
class StackReader {
 public:
  /// `markers` is a freebench._core.markers.StackMarkers.
  explicit StackReader(pybind11::handle markers);

  /// Gives a module and those within it their paths, unless they have one.
  void name_modules(pybind11::handle module, const std::string& path);

  Location locate();
  void for_each_parameter(const Host::ParameterVisitor& visit);

  /// Of the outermost module that is running: its arguments, and its keywords. None if there is none.
  pybind11::object outermost_call();

  /// `describe_stack` is Python code, but it runs only for a stack that has not been seen before.
  const CallStack* call_stack(pybind11::handle describe_stack);

 private:
  struct Code {
    pybind11::object code;  // held, so that its address is not reused
    std::string file;
    bool is_users;
    bool checkpoints;
  };
  struct Site {
    Location location;
    std::vector<Frame> frames;
  };
  struct Module {
    pybind11::weakref alive;
    const std::string* path;
  };

  const Code& describe(pybind11::object code);
  const std::string* known_path(pybind11::handle module);
  std::string_view path_of(PyFrameObject* call);
  /// But for the module's path, which one stack does not decide.
  Location read_location(pybind11::handle innermost);
  const Site* site_of(pybind11::handle innermost, std::size_t key);
  [[nodiscard]] pybind11::object self_of(pybind11::handle frame) const { return frame.attr(locals_)[self_]; }

  pybind11::object locals_ =
      pybind11::reinterpret_steal<pybind11::object>(PyUnicode_InternFromString("f_locals"));
  pybind11::str self_{"self"};
  pybind11::object module_call_;
  pybind11::object backward_call_;
  pybind11::object name_of_;
  std::vector<std::pair<std::string, bool>> folders_;
  std::unordered_map<PyObject*, Code> codes_;
  std::unordered_map<PyObject*, Module> modules_;
  std::unordered_set<std::string> paths_;
  std::unordered_map<std::size_t, CallStack> stacks_;  // by a hash of their lines
  std::unordered_map<std::size_t, Site> sites_;        // likewise
};

}  // namespace freebench::python
