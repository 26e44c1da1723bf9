#include "record/files.h"

#include <torch/csrc/jit/serialization/pickle.h>

#include "report/files.h"

namespace freebench::record {
namespace {

constexpr int kFormat = 1;
constexpr const char* kTensorFolder = "dump_tensor_data";

}  // namespace

GrowingFile::GrowingFile(const std::filesystem::path& path, const std::string& head, std::string tail)
    : tail_(std::move(tail)) {
  std::filesystem::create_directories(path.parent_path());
  stream_.open(path, std::ios::binary);
  stream_ << head;
  check();
}

void GrowingFile::add(const std::string& name, std::string_view value) {
  stream_ << (std::exchange(is_empty_, false) ? "\n" : ",\n") << record::quoted(name) << ": " << value;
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

std::string Files::head() const {
  const bool has_tensors = options_.record == "tensors";
  Draft head("{");
  head.key("freebench_record") << std::to_string(kFormat);
  head.key("task") << record::quoted(has_tensors ? "tensor" : "statistics");
  head.key("level") << record::quoted(options_.level);
  head.key("framework") << record::quoted("pytorch");
  head.key("dump_data_dir") << (has_tensors && folder_ ? record::quoted((*folder_ / kTensorFolder).string())
                                                       : "null");
  return (head.key("data") << "{").text();
}

void Files::write(const Entry& entry, std::int64_t step) {
  const std::scoped_lock lock(mutex_);
  if (!folder_) folder_ = destination_.folder_of_step(step);
  std::optional<GrowingFile>& file = entry.is_saved ? debug_ : dump_;
  if (!file) file.emplace(*folder_ / (entry.is_saved ? "debug.json" : "dump.json"), head(), "\n}}\n");
  file->add(entry.name, entry.value.text());
  if (entry.is_saved) return;
  if (!construct_) construct_.emplace(*folder_ / "construct.json", "{", "\n}\n");
  if (options_.level != "L1")
    construct_->add(entry.name, entry.parent.empty() ? "null" : record::quoted(entry.parent));
  if (entry.stack == nullptr) return;
  const auto [known, is_new] = stack_numbers_.try_emplace(entry.stack, stacks_.size());
  if (is_new) stacks_.emplace_back(entry.stack, Draft());
  stacks_[known->second].second.item() << record::quoted(entry.name);
}

void Files::add(Entry entry, std::int64_t step) {
  static const std::string work = "the record";
  agenda_.then(work, [this, step, entry = std::move(entry)] {
    if (destination_.try_writing([&] { write(entry, step); })) return ledger_.recorded();
    is_full_ = true;
    ledger_.skipped(Skip::kRecordFull);
  });
}

std::string Files::add_tensor(const at::Tensor& tensor, const std::string& name, std::int64_t step) {
  constexpr std::int64_t kOverhead = 1024;  // of the archive round the values
  constexpr std::size_t kLongestName = 200;
  if (is_full_) return {};
  const std::int64_t left = room_ -= static_cast<std::int64_t>(tensor.nbytes()) + kOverhead;
  if (left < 0) {
    if (!is_full_.exchange(true)) {
      ledger_.warn("record_size: the tensors would pass " + std::to_string(options_.record_size.bytes) +
                   " bytes at " + name + " in step " + std::to_string(step) +
                   ", so the record ends there. Raise it, or choose fewer steps, ops or modules");
    }
    return {};
  }
  std::string file = as_file_name(name);
  if (file.size() > kLongestName) file = "long_name." + std::to_string(++long_names_);
  file += ".pt";
  // A copy, since a view would bring its whole storage.
  const at::Tensor own = tensor.tensor_data().to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/false,
                                                 /*copy=*/true, at::MemoryFormat::Contiguous);
  const std::vector<char> archive = torch::jit::pickle_save(own);
  const auto write_it = [&] {
    write_file(destination_.folder_of_step(step) / kTensorFolder / file, {archive.data(), archive.size()});
  };
  if (destination_.try_writing(write_it)) return file;
  is_full_ = true;
  return {};
}

void Files::flush(bool close) {
  const std::scoped_lock lock(mutex_);
  const bool is_written = destination_.try_writing([&] {
    for (std::optional<GrowingFile>* file : {&dump_, &construct_, &debug_}) {
      if (*file) (*file)->flush();
    }
    if (!dump_ || !folder_) return;
    GrowingFile file(*folder_ / "stack.json", "{", "\n}\n");
    for (std::size_t i = 0; i < stacks_.size(); ++i) {
      Draft both("[[");
      both << stacks_[i].second << "], [";
      for (const std::string& frame : stacks_[i].first->frames) both.item() << record::quoted(frame);
      file.add(std::to_string(i), (both << "]]").text());
    }
    file.flush();
  });
  if (!is_written) is_full_ = true;
  if (!close) return;
  for (std::optional<GrowingFile>* file : {&dump_, &construct_, &debug_}) file->reset();
  folder_.reset();
  stack_numbers_.clear();
  stacks_.clear();
}

}  // namespace freebench::record
