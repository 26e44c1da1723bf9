#include "handlers/record/files.h"

#include <torch/csrc/jit/serialization/pickle.h>

#include "common/files.h"
#include "common/npy.h"
#include "report/run_files.h"

namespace freebench::record {
namespace {

constexpr int kFormat = 1;
constexpr const char* kTensorFolder = "dump_tensor_data";

std::string as_torch_file(const at::Tensor& dense) {
  const std::vector<char> archive = torch::jit::pickle_save(dense);
  return {archive.begin(), archive.end()};
}

/// NumPy has no bfloat16.
std::string as_numpy_file(const at::Tensor& dense) {
  const at::Tensor values = dense.scalar_type() == at::kBFloat16 ? dense.to(at::kFloat) : dense;
  const char kind = values.scalar_type() == at::kBool ? 'b'
                    : values.is_complex()             ? 'c'
                    : values.is_floating_point()      ? 'f'
                    : values.is_signed()              ? 'i'
                                                      : 'u';
  return encode_array(c10::str('<', kind, values.itemsize()), values.sizes(),
                      {static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
}

}  // namespace

GrowingFile::GrowingFile(const std::filesystem::path& path, const Json& empty, std::size_t depth)
    : tail_('\n' + std::string(depth, '}') + '\n') {
  std::filesystem::create_directories(path.parent_path());
  stream_.open(path, std::ios::binary);
  const std::string text = to_text(empty);
  stream_ << text.substr(0, text.size() - depth) << std::flush;
  check();
}

void GrowingFile::add(const std::string& name, Json value) {
  stream_ << (std::exchange(is_empty_, false) ? "\n" : ",\n") << to_text(name) << ": "
          << to_text(std::move(value));
  check();
}

void GrowingFile::flush() {
  stream_ << tail_ << std::flush;
  stream_.seekp(-std::ssize(tail_), std::ios::cur);
  check();
}

void GrowingFile::check() const {
  if (!stream_) throw std::system_error(errno, std::generic_category());
}

Json Files::head() const {
  const bool has_tensors = options_.record == "tensors" || !options_.tensor_list.empty();
  return {{"freebench_record", kFormat},
          {"task", keeps_only_overflows()         ? "overflow_check"
                   : options_.record == "tensors" ? "tensor"
                   : options_.record == "shapes"  ? "structure"
                                                  : "statistics"},
          {"level", options_.level},
          {"framework", is_mindspore ? "mindspore" : "pytorch"},
          {"dump_data_dir", has_tensors && folder_ ? Json((*folder_ / kTensorFolder).string()) : Json()},
          {"data", Json::object()}};
}

std::filesystem::path Files::folder_of(std::int64_t step) {
  std::filesystem::path folder = output_.folder_of_step(step);
  const std::scoped_lock lock(begun_mutex_);
  if (folder != begun_ && !entries_of(folder, kRecordFiles).empty() && !is_record(folder))
    throw std::system_error(EEXIST, std::generic_category(), folder);
  begun_ = folder;
  return folder;
}

void Files::write(Entry entry, std::int64_t step) {
  const std::scoped_lock lock(mutex_);
  if (!folder_) folder_ = folder_of(step);
  std::optional<GrowingFile>& file = entry.is_saved ? debug_ : dump_;
  if (!file) file.emplace(*folder_ / (entry.is_saved ? "debug.json" : "dump.json"), head(), 2);
  file->add(entry.name, std::move(entry.value));
  if (entry.is_saved) return;
  if (!construct_) construct_.emplace(*folder_ / "construct.json", Json::object(), 1);
  if (options_.level != "L1") construct_->add(entry.name, entry.parent.empty() ? Json() : Json(entry.parent));
  if (entry.stack == nullptr) return;
  const auto [known, is_new] = stack_numbers_.try_emplace(entry.stack, stacks_.size());
  if (is_new) stacks_.emplace_back(entry.stack, Json());
  stacks_[known->second].second.push_back(entry.name);
}

void Files::add(Entry entry, std::int64_t step) {
  static const std::string work = "the record";
  if (keeps_only_overflows() && !entry.is_saved) {
    const bool is_kept = !is_full_ && has_non_finite_tensor(entry.value);
    release_tensors(entry.value, is_kept, step);
    if (!is_kept) return report_.skipped(is_full_ ? Skip::kRecordFull : Skip::kFinite);
    if (overflows_ == 0)
      report_.warn("overflow_check: " + entry.name + " holds a NaN or an infinity in step " +
                   std::to_string(step));
    if (++overflows_ == options_.overflow_nums.value) is_full_ = true;
  } else if (keeps_only_overflows()) {
    release_tensors(entry.value, /*writes=*/true, step);
  }
  queue_.then(work, [this, step, entry = std::move(entry)]() mutable {
    if (output_.try_writing([&] { write(std::move(entry), step); })) return report_.recorded();
    is_full_ = true;
    report_.skipped(Skip::kRecordFull);
  });
}

void Files::release_tensors(Json& value, bool writes, std::int64_t step) {
  if (!value.is_structured()) return;
  if (!value.is_object() || !value.contains("data_name") || !value["data_name"].is_string()) {
    for (Json& member : value) release_tensors(member, writes, step);
    return;
  }
  std::unique_lock lock(mutex_);
  const auto held = held_.extract(value["data_name"].get<std::string>());
  lock.unlock();
  if (held && writes && !write_tensor(held.mapped().cpu(), held.key(), step)) value.erase("data_name");
}

std::string Files::add_tensor(const at::Tensor& tensor, const std::string& name, std::int64_t step) {
  constexpr std::size_t kLongestName = 200;
  if (is_full_) return {};
  std::string file = as_file_name(name);
  if (file.size() > kLongestName) file = "long_name." + std::to_string(++long_names_);
  file += is_mindspore ? ".npy" : ".pt";
  // A copy, since a view would bring its whole storage.
  const at::Tensor own =
      tensor.tensor_data().to(keeps_only_overflows() ? tensor.device() : at::kCPU, tensor.scalar_type(),
                              /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
  if (!keeps_only_overflows()) return write_tensor(own, file, step) ? file : "";
  const std::scoped_lock lock(mutex_);
  held_[file] = own;
  return file;
}

bool Files::write_tensor(const at::Tensor& own, const std::string& file, std::int64_t step) {
  constexpr std::int64_t kOverhead = 1024;  // of the archive round the values
  const std::int64_t left = room_ -= static_cast<std::int64_t>(own.nbytes()) + kOverhead;
  if (left < 0) {
    if (!is_full_.exchange(true)) {
      report_.warn("record_size: the tensors would pass " + std::to_string(options_.record_size.bytes) +
                   " bytes at " + file + " in step " + std::to_string(step) +
                   ", so the record ends there. Raise it, or choose fewer steps, ops or modules");
    }
    return false;
  }
  const std::string archive = is_mindspore ? as_numpy_file(own) : as_torch_file(own);
  const auto write_it = [&] { write_file(folder_of(step) / kTensorFolder / file, archive); };
  if (output_.try_writing(write_it)) return true;
  is_full_ = true;
  return false;
}

void Files::flush(bool close) {
  const std::scoped_lock lock(mutex_);
  const bool is_written = output_.try_writing([&] {
    for (std::optional<GrowingFile>* file : {&dump_, &construct_, &debug_}) {
      if (*file) (*file)->flush();
    }
    if (!dump_ || !folder_) return;
    GrowingFile file(*folder_ / "stack.json", Json::object(), 1);
    for (std::size_t i = 0; i < stacks_.size(); ++i)
      file.add(std::to_string(i), Json::array({stacks_[i].second, stacks_[i].first->frames}));
    file.flush();
  });
  if (!is_written) is_full_ = true;
  if (!close) return;
  for (std::optional<GrowingFile>* file : {&dump_, &construct_, &debug_}) file->reset();
  folder_.reset();
  held_.clear();
  stack_numbers_.clear();
  stacks_.clear();
}

}  // namespace freebench::record
