#include "checkpoint/safetensors.h"

#include <unistd.h>

#include <cstring>

#include "base/numbers.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/fixture.h"

namespace dunlin {
namespace {

using testing::AllOf;
using testing::HasSubstr;

std::string with_length(const std::string& header) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header;
}

int64_t resident_bytes() {
  int64_t total_pages = 0;
  int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> total_pages >> resident_pages;
  return resident_pages * getpagesize();
}

class Safetensors : public FolderTest {
 protected:
  std::string refusal(const std::string& content) const {
    write("model.safetensors", content);
    return error_of([&] { read_safetensors(folder / "model.safetensors"); });
  }

  // A Llama whose file has `padding` bytes of a skipped tensor first, and starts its data at an odd address. It is all
  // holes, but for the last value of the embedding, which is 1.
  void write_hollow_llama(int vocabulary, int64_t padding) const {
    write_config(kSmallLlama, json{{"vocab_size", vocabulary}, {"tie_word_embeddings", true}}.dump());
    json header;
    int64_t end = 0;
    const auto add = [&](const std::string& name, const std::vector<int64_t>& shape) {
      const int64_t begin = end;
      end += 2 * shape[0] * (shape.size() == 2 ? shape[1] : 1);
      header["model." + name + ".weight"] = {{"dtype", "BF16"}, {"shape", shape}, {"data_offsets", {begin, end}}};
    };
    add("vision_tower.odd", {padding / 2});
    for (const std::string part : {"q", "k", "v", "o"}) add("layers.0.self_attn." + part + "_proj", {128, 128});
    add("layers.0.mlp.gate_up_proj", {64, 128});
    add("layers.0.mlp.down_proj", {128, 32});
    for (const char* norm : {"norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"}) add(norm, {128});
    add("embed_tokens", {vocabulary, 128});
    std::string text = header.dump();
    text.resize(text.size() | 1, ' ');
    std::ofstream file(folder / "model.safetensors", std::ios::binary);
    file << with_length(text);
    file.seekp(end - 2, std::ios::cur) << "\x80\x3F";
  }
};

TEST_F(Safetensors, EveryFactOfTheHeaderIsChecked) {
  const auto file = [](std::string_view dtype, std::string_view shape, std::string_view offsets, size_t bytes) {
    return with_length(fmt::format(R"({{"a": {{"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}},
                                       "b": {{"dtype": "{}", "shape": {}, "data_offsets": {}}}}})",
                                   dtype, shape, offsets)) +
           std::string(bytes, 'x');
  };
  EXPECT_EQ(refusal(file("F32", "[]", "[4, 8]", 8)), "no error");
  EXPECT_EQ(refusal(file("F32", "[3, 0]", "[4, 4]", 4)), "no error");
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "truncated"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"},
      {"<!DOCTYPE html>", "not a safetensors file"},
      {with_length("{}").substr(0, 9), "truncated"},
      {with_length("[1]"), "not a JSON object"},
      {with_length(R"({"a": 1})"), "must be an object"},
      {file("F32", "[]", "[4, 8]", 7), "truncated"},
      {file("F32", "[]", "[4, 8]", 9), "too long"},
      {file("F32", "[]", "[2, 6]", 6), "overlaps"},
      {file("F32", "[]", "[6, 10]", 10), "gap"},
      {file("F32", "[]", "[8, 4]", 8), "data_offsets[1]"},
      {file("F32", "[]", "[4]", 8), "two offsets"},
      {file("F32", "[2]", "[4, 8]", 8), "does not fit F32 [2]"},
      {file("F32", "[-1]", "[4, 8]", 8), "shape[0]"},
      {file("F32", "null", "[4, 8]", 8), "shape is null"},
      {file("U8", "[4294967296, 4294967296]", "[4, 4]", 4), "does not fit"},
      {file("F33", "[]", "[4, 8]", 8), "F33"},
  };
  for (const auto& [content, named] : cases) {
    EXPECT_THAT(refusal(content), AllOf(HasSubstr("model.safetensors"), HasSubstr(named)));
  }
}

TEST_F(Safetensors, DamageGivesAnErrorOrTensorsInsideTheFile) {
  const std::string intact = with_length(R"({"a":{"dtype":"F16","shape":[2,3],"data_offsets":[0,12]},)"
                                         R"("b":{"dtype":"U8","shape":[8],"data_offsets":[12,20]}})") +
                             std::string(20, 'x');
  for (int round = 0; round < 1000; ++round) {
    std::string content = intact;
    content[random_bits(1, round) % content.size()] = "0129-,]\"\xFF"[random_bits(2, round) % 9];
    if (refusal(content) != "no error") continue;
    for (const Tensor& tensor : read_safetensors(folder / "model.safetensors")) {
      EXPECT_LE(tensor.bytes.data() + tensor.bytes.size(), tensor.file->bytes().data() + content.size());
    }
  }
}

TEST_F(Safetensors, NamesCannotSendControlCharactersToTheTerminal) {
  EXPECT_THAT(refusal(with_length(R"({"\u001b[2J": {"dtype": "\u001b[2J"}})")), testing::Not(HasSubstr("\x1b")));
}

TEST_F(Safetensors, UnalignedDataPastFourGigabytesIsReadAfterTheCheckpointIsGone) {
  write_hollow_llama(40, int64_t{5} << 30);
  const StoredMatrix embedding = open_checkpoint(folder).weights.embedding;
  std::vector<float> row(128);
  embedding.read().view.decode_row(39, row);
  EXPECT_THAT(std::span(row).last(2), testing::ElementsAre(0, 1));
}

TEST_F(Safetensors, AnInputScaleIsAMultiplierOrElseOne) {
  write_config(kSmallLlama, R"({"tie_word_embeddings": true, "quantization_config": {"quant_algo": "NVFP4",
                                "quant_method": "modelopt", "exclude_modules": ["lm_head"]}})");
  json header;
  std::string data;
  const auto add = [&](const std::string& name, const char* dtype, const std::vector<int>& shape, size_t bytes) {
    header["model." + name] = {
        {"dtype", dtype}, {"shape", shape}, {"data_offsets", {data.size(), data.size() + bytes}}};
    data.append(bytes, 0);
  };
  const auto add_scalar = [&](const std::string& name, float value) {
    add(name, "F32", {}, sizeof value);
    std::memcpy(&data[data.size() - sizeof value], &value, sizeof value);
  };
  const auto add_nvfp4 = [&](const std::string& module, int rows, int cols, bool packed, std::optional<float> input) {
    const std::string name = "layers.0." + module + "_proj.";
    add(name + (packed ? "weight_packed" : "weight"), "U8", {rows, cols / 2}, rows * cols / 2);
    add(name + "weight_scale", "F8_E4M3", {rows, cols / 16}, rows * cols / 16);
    add_scalar(name + (packed ? "weight_global_scale" : "weight_scale_2"), 1);
    if (input) add_scalar(name + (packed ? "input_global_scale" : "input_scale"), *input);
  };
  add_nvfp4("self_attn.q", 128, 128, false, 0.375);
  add_nvfp4("self_attn.k", 128, 128, true, 16);
  add_nvfp4("self_attn.v", 128, 128, false, 0);
  add_nvfp4("self_attn.o", 128, 128, true, INFINITY);
  add_nvfp4("mlp.gate_up", 64, 128, false, 3);
  add_nvfp4("mlp.down", 128, 32, false, {});
  for (const std::string norm : {"norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"}) {
    add(norm + ".weight", "BF16", {128}, 256);
  }
  add("embed_tokens.weight", "BF16", {40, 128}, size_t{40} * 256);
  add_scalar("embed_tokens.input_scale", 5);
  write("model.safetensors", with_length(header.dump()) + data);

  const StoredLayer layer = open_checkpoint(folder).weights.layers.at(0);
  std::vector<float> scales;
  for (const StoredMatrix& matrix :
       {layer.query, layer.key, layer.value, layer.output, layer.mlp->up, layer.mlp->down}) {
    scales.push_back(matrix.read().view.input_scale);
  }
  EXPECT_THAT(scales, testing::ElementsAre(0.375, 0.0625, 1, 1, 3, 1));
}

TEST_F(Safetensors, DroppingAMatrixReleasesItsPages) {
  constexpr int kRows = 1 << 18;
  constexpr int64_t kBytes = int64_t{kRows} * 256;
  write_hollow_llama(kRows, 0);
  const Checkpoint checkpoint = open_checkpoint(folder);
  LoadedMatrix matrix = checkpoint.weights.embedding.read();
  int sum = 0;
  for (int row = 0; row < kRows; ++row) sum += matrix.view.row_codes(row)[255];
  EXPECT_EQ(sum, 0x3F);
  const int64_t while_held = resident_bytes();
  matrix.owner.reset();
  EXPECT_GT(while_held - resident_bytes(), kBytes * 3 / 4);
}

}  // namespace
}  // namespace dunlin
