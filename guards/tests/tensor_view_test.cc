#include "guards/tensor_view.h"

#include <set>

#include "gtest/gtest.h"
#include "guards/dlpack.h"
#include "tests/support/workbench.h"

namespace keel::testing {
namespace {

std::multiset<const float*> Addresses(const TensorView& view) {
  std::multiset<const float*> all;
  for (int64_t i = 0; i < view.size(); ++i) {
    all.insert(view.as<float>() + i / view.shape[1] * view.strides[0] +
               i % view.shape[1] * view.strides[1]);
  }
  return all;
}

TEST(TensorView, OverlapIsNeverMissed) {
  std::vector<float> memory(200);
  Random random(1);
  const auto any = [&] {
    return TensorView(&memory[random.Between(80, 110)], DType::kF32,
                      {random.Between(0, 4), random.Between(1, 4)},
                      {random.Between(-12, 12), random.Between(-4, 4)}, Device::Cpu());
  };
  for (int round = 0; round < 20000; ++round) {
    const TensorView a = any(), b = any();
    const std::multiset<const float*> in_a = Addresses(a);
    for (const float* address : in_a) ASSERT_TRUE(in_a.count(address) == 1 || MayOverlapItself(a));
    for (const float* address : Addresses(b))
      ASSERT_TRUE(!in_a.contains(address) || MayOverlap(a, b));
  }
}

TEST(TensorView, SideBySideSlicesDoNotOverlap) {
  std::vector<float> memory(60);
  const TensorView whole(memory.data(), {6, 10});
  EXPECT_FALSE(MayOverlap(whole.Slice(1, 0, 4), whole.Slice(1, 4, 10)));
  EXPECT_FALSE(MayOverlap(whole.Slice(1, 0, 10, 2), whole.Slice(1, 1, 10, 2)));
  EXPECT_FALSE(MayOverlap(whole.Slice(0, 0, 3), whole.Slice(0, 3, 6)));
  EXPECT_FALSE(MayOverlapItself(whole.Permute({1, 0}).Slice(0, 1, 9, 3)));
}

TEST(TensorView, RoundTripsThroughDLPack) {
  std::vector<double> memory(12);
  for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32, DType::kF64, DType::kU8,
                            DType::kI32, DType::kI64}) {
    TensorView view = TensorView(memory.data(), dtype, {3, 4}, Device::Cuda(2)).Permute({1, 0});
    DLTensor tensor = ToDLPack(view);
    const TensorView back = Must(FromDLPack(tensor));
    EXPECT_EQ(std::tie(back.data, back.dtype, back.shape, back.strides, back.device),
              std::tie(view.data, view.dtype, view.shape, view.strides, view.device));
    tensor.strides = nullptr;
    tensor.byte_offset = 8;
    EXPECT_EQ(Must(FromDLPack(tensor)).strides, Dims({3, 1}));
    EXPECT_EQ(Must(FromDLPack(tensor)).data, &memory[1]);
    tensor.dtype = {kDLInt, 16, 1};
    EXPECT_TRUE(Refuses(FromDLPack(tensor).status(), {"16 bits"}));
  }
}

}  // namespace
}  // namespace keel::testing
