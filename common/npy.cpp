#include "common/npy.h"

#include <boost/algorithm/string/replace.hpp>
#include <fstream>
#include <sstream>
#include <stdexcept>

namespace freebench {
namespace {

constexpr std::string_view kNpyMagic("\x93NUMPY\x01\x00", 8);
constexpr std::string_view kNpyHeader = "{'descr': '|b1', 'fortran_order': False, 'shape': (";
constexpr std::size_t kNpyPrefix = kNpyMagic.size() + 2;  // then the header's length, in two bytes

}  // namespace

std::string joined(std::span<const std::int64_t> sizes) {
  std::string text;
  for (const std::int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return text;
}

std::string encode_array(std::string_view dtype, std::span<const std::int64_t> shape,
                         std::string_view bytes) {
  constexpr std::size_t kAlignment = 64;
  std::string header = std::string(kNpyHeader).replace(kNpyHeader.find("|b1"), 3, dtype) + joined(shape) +
                       (shape.size() == 1 ? ",), }" : "), }");
  header.append(kAlignment - 1 - ((kNpyPrefix + header.size()) % kAlignment), ' ') += '\n';
  std::string file(kNpyMagic);
  file += static_cast<char>(header.size() % 256);
  file += static_cast<char>(header.size() / 256);
  return file.append(header).append(bytes);
}

bool is_array_of_directions(std::string_view head) {
  return head.size() >= kNpyPrefix && head.starts_with(kNpyMagic) &&
         head.substr(kNpyPrefix).starts_with(kNpyHeader);
}

Directions read_directions(const std::filesystem::path& file) {
  std::ostringstream content;
  content << std::ifstream(file, std::ios::binary).rdbuf();
  const std::string text = std::move(content).str();
  const auto refuse = [&](const char* problem) {
    return std::invalid_argument(file.string() + ' ' + problem +
                                 "; record that step again, or delete the file");
  };
  if (!is_array_of_directions(text)) throw refuse("is not a NumPy array of booleans in C order");
  const auto byte = [&](std::size_t at) {
    return static_cast<std::size_t>(static_cast<unsigned char>(text[at]));
  };
  const std::size_t data = kNpyPrefix + byte(kNpyPrefix - 2) + (256 * byte(kNpyPrefix - 1));
  const std::size_t shape = kNpyPrefix + kNpyHeader.size();
  Directions directions{.shape = text.substr(shape, text.find(')', shape) - shape),
                        .bytes = text.substr(std::min(data, text.size()))};
  std::size_t elements = 1;
  std::istringstream sizes(boost::replace_all_copy(directions.shape, ",", " "));
  for (std::size_t size = 0; sizes >> size;) elements *= size;
  if (directions.bytes.size() != elements) throw refuse("is truncated");
  return directions;
}

}  // namespace freebench
