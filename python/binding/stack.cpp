#include "stack.h"

#include <frameobject.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <bit>

#include "binding.h"

namespace freebench::python {
namespace {

namespace py = pybind11;

template <class T>
py::object steal(T* object) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
}

PyFrameObject* as_frame(py::handle frame) { return reinterpret_cast<PyFrameObject*>(frame.ptr()); }
py::object caller_of(py::handle frame) { return steal(PyFrame_GetBack(as_frame(frame))); }
py::object code_of(py::handle frame) { return steal(PyFrame_GetCode(as_frame(frame))); }

constexpr std::size_t kMostStacks = 1 << 16;

/// Mixes the frame's code and its position in that into `hash`.
std::size_t hash_with(std::size_t hash, py::handle frame) {
#if PY_VERSION_HEX >= 0x030B0000
  const std::size_t position = PyFrame_GetLasti(as_frame(frame));
#else
  const std::size_t position = as_frame(frame)->f_lasti;
#endif
  return (std::rotl(hash, 23) ^ (std::hash<PyObject*>()(code_of(frame).ptr()) + (position << 44))) *
         0x9E3779B97F4A7C15;
}

/// A path need not be valid Unicode.
std::string bytes_of(py::handle text) {
  return py::bytes(steal(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace")));
}

}  // namespace

StackReader::StackReader(py::handle markers)
    : module_call_(markers.attr("module_call")),
      backward_call_(markers.attr("backward_call")),
      name_of_(markers.attr("name_of")),
      folders_(markers.attr("folders").cast<decltype(folders_)>()) {}

const StackReader::Code& StackReader::describe(py::object code) {
  PyObject* key = code.ptr();
  if (const auto known = codes_.find(key); known != codes_.end()) return known->second;
  std::string file = bytes_of(code.attr("co_filename"));
  const auto folder =
      std::ranges::find_if(folders_, [&](const auto& each) { return file.starts_with(each.first); });
  const bool is_users = folder == folders_.end() || folder->second;
  const bool checkpoints = file.ends_with("/torch/utils/checkpoint.py");
  if (is_users) file = bytes_of(name_of_(code.attr("co_filename")));
  return codes_[key] = {.code = std::move(code),
                        .file = std::move(file),
                        .is_users = is_users,
                        .checkpoints = checkpoints};
}

const std::string* StackReader::known_path(py::handle module) {
  const auto known = modules_.find(module.ptr());
  return known != modules_.end() && known->second.alive().is(module) ? known->second.path : nullptr;
}

void StackReader::name_modules(py::handle module, const std::string& path) {
  std::unordered_set<PyObject*> visited;
  const auto visit = [&](const auto& self, py::handle each, const std::string& name) -> void {
    if (each.is_none() || !visited.insert(each.ptr()).second) return;
    if (known_path(each) == nullptr) {
      modules_[each.ptr()] = {.alive = py::weakref(each), .path = &*paths_.insert(name).first};
    }
    for (const py::handle item : each.attr("_modules").attr("items")()) {
      const auto pair = py::reinterpret_borrow<py::tuple>(item);
      self(self, pair[1], (name.empty() ? "" : name + '.') + bytes_of(pair[0]));
    }
  };
  visit(visit, module, path);
}

std::string_view StackReader::path_of(PyFrameObject* call) {
  const py::handle innermost(reinterpret_cast<PyObject*>(call));
  if (const std::string* path = known_path(self_of(innermost))) return *path;
  // Name it from the outermost module that is running. One that is nobody's child takes its caller's path.
  std::vector<py::object> running;
  for (auto frame = py::reinterpret_borrow<py::object>(innermost); frame; frame = caller_of(frame)) {
    if (code_of(frame).is(module_call_)) running.push_back(self_of(frame));
  }
  const std::string* path = &*paths_.insert("").first;
  std::ranges::reverse(running);
  for (const py::object& module : running) {
    const std::string* known = known_path(module);
    name_modules(module, known != nullptr ? *known : *path);
    path = known_path(module);
  }
  return *path;
}

const CallStack* StackReader::call_stack(py::handle describe_stack) {
  const py::object innermost = steal(PyThreadState_GetFrame(PyThreadState_Get()));
  std::size_t key = 0;
  for (py::object frame = innermost; frame; frame = caller_of(frame)) {
    const Code& code = describe(code_of(frame));
    const std::size_t line = code.is_users ? PyFrame_GetLineNumber(as_frame(frame)) : 0;
    key = (std::rotl(key, 23) ^ (std::hash<const Code*>()(&code) + (line << 48))) * 0x9E3779B97F4A7C15;
  }
  if (const auto known = stacks_.find(key); known != stacks_.end()) return &known->second;
  if (!innermost || stacks_.size() >= kMostStacks) return nullptr;
  auto [frames, phase] = describe_stack(innermost).cast<std::pair<std::vector<std::string>, std::string>>();
  return &stacks_.try_emplace(key, CallStack{.frames = std::move(frames), .phase = std::move(phase)})
              .first->second;
}

const StackReader::Site* StackReader::site_of(py::handle innermost, std::size_t key) {
  if (const auto known = sites_.find(key); known != sites_.end()) return &known->second;
  if (sites_.size() >= kMostStacks) return nullptr;
  std::vector<Frame> frames;
  for (auto frame = py::reinterpret_borrow<py::object>(innermost); frame; frame = caller_of(frame)) {
    if (const Code& code = describe(code_of(frame)); code.is_users)
      frames.push_back(
          {code.file, PyFrame_GetLineNumber(as_frame(frame)), bytes_of(code.code.attr("co_name"))});
  }
  std::ranges::reverse(frames);
  Site& site = sites_.emplace(key, Site{read_location(innermost), std::move(frames)}).first->second;
  site.location.stack = &site.frames;
  return &site;
}

void StackReader::for_each_parameter(const Host::ParameterVisitor& visit) {
  // A visit may let go of Python's lock, and so let other threads name modules.
  std::vector<std::tuple<const std::string*, std::string, at::Tensor>> found;
  std::erase_if(modules_, [](const auto& each) { return each.second.alive().is_none(); });
  const py::str table("_parameters");
  for (const auto& [address, module] : modules_) {
    for (const auto& [name, weight] : py::dict(py::getattr(module.alive(), table, py::dict()))) {
      if (!weight.is_none()) found.emplace_back(module.path, bytes_of(name), unwrap(weight));
    }
  }
  // Tied weights go by the same name in every run.
  std::ranges::sort(found, {},
                    [](const auto& each) { return std::tie(*std::get<0>(each), std::get<1>(each)); });
  for (const auto& [module, name, weight] : found) visit(*module, name, weight);
}

py::object StackReader::outermost_call() {
  py::object found = py::none();
  for (py::object frame = steal(PyThreadState_GetFrame(PyThreadState_Get())); frame;
       frame = caller_of(frame)) {
    if (code_of(frame).is(module_call_)) found = frame;
  }
  if (found.is_none()) return found;
  const py::object names = found.attr("f_locals");
  return py::make_tuple(names["args"], names["kwargs"]);
}

Location StackReader::locate() {
  const py::object innermost = steal(PyThreadState_GetFrame(PyThreadState_Get()));
  py::object call;
  std::size_t key = 0;
  for (py::object frame = innermost; frame; frame = caller_of(frame)) {
    key = hash_with(key, frame);
    if (!call && code_of(frame).is(module_call_)) call = frame;
  }
  const Site* site = site_of(innermost, key);
  Location location = site != nullptr ? site->location : read_location(innermost);
  if (location.is_in_module) location.module = path_of(as_frame(call));
  return location;
}

Location StackReader::read_location(py::handle innermost) {
  Location location{.awaits_backward = true};
  bool has_line = false;
  bool has_module = false;
  bool beyond_backward = false;
  for (auto frame = py::reinterpret_borrow<py::object>(innermost); frame && !(has_line && has_module);
       frame = caller_of(frame)) {
    py::object code = code_of(frame);
    if (code.is(backward_call_)) {
      beyond_backward = has_module = true;
    } else if (code.is(module_call_)) {
      if (std::exchange(has_module, true)) continue;
      location.is_in_module = true;
    } else if (const Code* known = has_line ? nullptr : &describe(std::move(code));
               known != nullptr && known->is_users) {
      has_line = true;
      location.file = known->file;
      location.line = PyFrame_GetLineNumber(as_frame(frame));
      location.awaits_backward = beyond_backward;
    } else if (known != nullptr && known->checkpoints && !beyond_backward) {
      location.is_checkpointed = true;
    }
  }
  return location;
}

}  // namespace freebench::python
