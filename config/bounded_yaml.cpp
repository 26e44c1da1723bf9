#include <yaml-cpp/eventhandler.h>

#include <map>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "config/settings.h"

namespace freebench {
namespace {

constexpr std::size_t kDeepest = 32;
constexpr std::size_t kMostText = 4 << 20;

/// Adds up a document's size without building it.
class SizeCounter final : public YAML::EventHandler {
 public:
  using Mark = const YAML::Mark&;
  using Tag = const std::string&;

  void OnDocumentStart(Mark /*mark*/) override {}
  void OnDocumentEnd() override {}
  void OnNull(Mark /*mark*/, YAML::anchor_t anchor) override { add(anchors_[anchor] = {.values = 1}); }
  void OnScalar(Mark /*mark*/, Tag /*tag*/, YAML::anchor_t anchor, const std::string& value) override {
    add(anchors_[anchor] = {.values = 1, .text = value.size()});
  }
  void OnAlias(Mark /*mark*/, YAML::anchor_t anchor) override {
    if (!anchors_.contains(anchor)) throw std::length_error("an alias lies within what it stands for");
    add(anchors_[anchor]);
  }
  void OnSequenceStart(Mark /*mark*/, Tag /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(anchor);
  }
  void OnMapStart(Mark /*mark*/, Tag /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Weight {
    std::size_t values = 0;
    std::size_t text = 0;
  };

  void add(Weight weight) {
    total_ = {.values = total_.values + weight.values, .text = total_.text + weight.text};
    if (total_.values > kMostValues || total_.text > kMostText)
      throw std::length_error("with its aliases expanded, it has more than 100,000 values or 4 MiB of text");
  }

  void open(YAML::anchor_t anchor) {
    open_.emplace_back(anchor, total_);
    if (open_.size() > kDeepest) throw std::length_error("it is nested more than 32 deep");
    add({.values = 1});
  }

  void close() {
    const auto [anchor, before] = open_.back();
    open_.pop_back();
    anchors_[anchor] = {.values = total_.values - before.values, .text = total_.text - before.text};
  }

  Weight total_;
  std::vector<std::pair<YAML::anchor_t, Weight>> open_;
  std::map<YAML::anchor_t, Weight> anchors_;
};

}  // namespace

YAML::Node load_bounded(const std::string& text) {
  std::istringstream stream(text);
  SizeCounter counter;
  YAML::Parser(stream).HandleNextDocument(counter);
  return YAML::Load(text);
}

}  // namespace freebench
