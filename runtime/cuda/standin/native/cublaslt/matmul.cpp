// Choosing an algorithm and queueing a product. The algorithm takes all that the preference offers: the full alignment
// and the whole workspace.
#include <algorithm>

#include "objects.h"

namespace standin::lt {
namespace {

constexpr size_t WORKSPACE_ALIGNMENT = 256;
// Enough to spoil whatever else is kept there, and little enough to cost no time.
constexpr size_t SCRIBBLED_BYTES = 4096;
constexpr unsigned MIN_BF16_CAPABILITY = 80;

struct Algorithm {
    uint64_t fingerprint;
    Preference preference;
    uint64_t unused[4];
};
static_assert(sizeof(Algorithm) == 64);

struct HeuristicResult {
    Algorithm algorithm;
    size_t workspace_bytes;
    int status;
    float waves;
    int reserved[4];
};

uint64_t fingerprint_of(const Problem& problem) {
    uint64_t hash = 0xcbf29ce484222325 + problem.transposes_a + 2 * problem.transposes_b;
    for (const Layout& layout : {problem.a, problem.b, problem.c, problem.d}) {
        for (uint64_t value : {uint64_t(layout.type), layout.rows, layout.columns, layout.stride}) {
            hash = (hash ^ value ^ hash >> 29) * 0x9e3779b97f4a7c15;
        }
    }
    return hash;
}

Problem problem_of(const Device& device, Handle library, Handle operation, Handle a, Handle b, Handle c, Handle d) {
    REQUIRE(library_of(library).ordinal == device.ordinal, NOT_INITIALIZED, "the handle is for another device");
    REQUIRE(device.spec.capability >= MIN_BF16_CAPABILITY, ARCH_MISMATCH, "BF16 needs compute capability 8.0");
    const auto [transposes_a, transposes_b] = operation_of(operation);
    const Problem p{transposes_a, transposes_b, layout_of(a), layout_of(b), layout_of(c), layout_of(d)};
    REQUIRE(p.a.type == BF16 && p.b.type == BF16 && p.c.type == p.d.type, NOT_SUPPORTED,
            "A and B must be BF16, and C and D of one type");
    const uint64_t m = transposes_a ? p.a.columns : p.a.rows, k = transposes_a ? p.a.rows : p.a.columns;
    const uint64_t n = transposes_b ? p.b.rows : p.b.columns, b_rows = transposes_b ? p.b.columns : p.b.rows;
    REQUIRE(k == b_rows && p.c.rows == m && p.c.columns == n && p.d.rows == m && p.d.columns == n, INVALID_VALUE,
            "op(A) is %zu x %zu, op(B) %zu x %zu, C %zu x %zu and D %zu x %zu", m, k, b_rows, n, p.c.rows, p.c.columns,
            p.d.rows, p.d.columns);
    return p;
}

struct Operand {
    const char* name;
    Span span;
    size_t alignment;
    bool is_written;
};

std::vector<Operand> operands_of(const Product& product, const Preference& preference, Span workspace) {
    const Problem& p = product.problem;
    const auto matrix = [&](const char* name, uintptr_t start, const Layout& layout) {
        const size_t alignment = std::max<size_t>(preference.alignments[*name - 'A'], layout.element_bytes());
        return Operand{name, {start, layout.bytes()}, alignment, *name == 'D'};
    };
    std::vector<Operand> operands{matrix("A", product.a, p.a), matrix("B", product.b, p.b)};
    operands.push_back(matrix("D", product.d, p.d));
    if (product.c == product.d) {
        REQUIRE(p.c.stride == p.d.stride, INVALID_VALUE, "C is D, but their leading dimensions differ");
        operands.back().alignment = std::max<size_t>(operands.back().alignment, preference.alignments[2]);
    } else if (product.beta != 0) {
        operands.push_back(matrix("C", product.c, p.c));
    }
    if (workspace.size) operands.push_back({"the workspace", workspace, WORKSPACE_ALIGNMENT, true});
    for (const Operand& operand : operands) {
        REQUIRE(operand.span.start && operand.span.start % operand.alignment == 0, INVALID_VALUE,
                "%s at 0x%zx is null or not aligned to %zu", operand.name, operand.span.start, operand.alignment);
        for (const Operand& other : operands) {
            REQUIRE(&other == &operand || !operand.is_written || !operand.span.overlaps(other.span), INVALID_VALUE,
                    "%s overlaps %s", operand.name, other.name);
        }
    }
    return operands;
}

void execute(Device& device, Product product, const std::vector<Operand>& operands, Span workspace) {
    for (const Operand& operand : operands) {
        if (device.memory.allows(operand.span.start, operand.span.size, operand.is_written)) continue;
        const std::string what = std::string(operand.name) + ", of " + std::to_string(operand.span.size) + " bytes,";
        device.crash(ILLEGAL_ADDRESS, "cublasLtMatmul: " + what + " leaves accessible device memory");
    }
    ++device.launches["cublasLtMatmul"];
    std::fill_n(reinterpret_cast<uint8_t*>(workspace.start), std::min(workspace.size, SCRIBBLED_BYTES), 0xff);
    if (device.sabotage.count("matmul")) product.alpha = -product.alpha;
    compute(product);
}

}  // namespace

extern "C" int cublasLtMatmulAlgoGetHeuristic(Handle library, Handle operation, Handle a, Handle b, Handle c, Handle d,
                                              Handle preference, int wanted, void* results, int* found) {
    const int code = call(__func__, 0, [&](Device& device) {
        const Problem problem = problem_of(device, library, operation, a, b, c, d);
        REQUIRE(wanted > 0 && results && found, INVALID_VALUE, "no room for a result");
        const Preference limits = preference_of(preference);
        auto* result = static_cast<HeuristicResult*>(results);
        result[0] = {{fingerprint_of(problem), limits, {}}, limits.max_workspace_bytes, 0, 1, {}};
        for (int index = 1; index < wanted; ++index) result[index].status = NOT_SUPPORTED - STATUS_OFFSET;
        *found = 1;
    });
    return status_of(code, NOT_INITIALIZED);
}

extern "C" int cublasLtMatmul(Handle library, Handle operation, const float* alpha, uintptr_t a, Handle a_layout,
                              uintptr_t b, Handle b_layout, const float* beta, uintptr_t c, Handle c_layout,
                              uintptr_t d, Handle d_layout, const void* chosen, uintptr_t workspace_start,
                              size_t workspace_bytes, Handle stream) {
    const int code = call(__func__, stream, [&](Device& device) {
        const Problem problem = problem_of(device, library, operation, a_layout, b_layout, c_layout, d_layout);
        for (const float* scale : {alpha, beta}) {
            REQUIRE(scale && !span_around(device.memory.reservations, reinterpret_cast<uintptr_t>(scale)),
                    INVALID_VALUE, "alpha and beta must be on the host");
        }
        const auto* algorithm = static_cast<const Algorithm*>(chosen);
        REQUIRE(algorithm && algorithm->fingerprint == fingerprint_of(problem), NOT_SUPPORTED,
                "the algorithm did not come from a heuristic for this problem");
        REQUIRE(workspace_bytes >= algorithm->preference.max_workspace_bytes, INVALID_VALUE,
                "the algorithm needs a workspace of %zu bytes, not %zu", algorithm->preference.max_workspace_bytes,
                workspace_bytes);
        const Product product{problem, *alpha, *beta, a, b, c, d};
        const Span workspace{workspace_start, workspace_bytes};
        const std::vector<Operand> operands = operands_of(product, algorithm->preference, workspace);
        const auto run = [=](Device& device) { execute(device, product, operands, workspace); };
        Work work{"cublasLtMatmul", run, {}, 0, true};
        for (const Operand& operand : operands) work.uses.push_back(operand.span);
        submit(find_stream(device, stream), std::move(work));
    });
    return status_of(code, EXECUTION_FAILED);
}

}  // namespace standin::lt
