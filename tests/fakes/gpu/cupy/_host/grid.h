// What a compiled kernel and grid.cpp know of each other.
#define EXPORTED extern "C" __attribute__((visibility("default")))

struct dim3 { unsigned x, y, z; };
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace host {

typedef unsigned long long Word;

struct Parameter {
    char access;  // by value, or a pointer to read or to write through: v, r or w
    char kind;    // integer, float or struct: i, f or V
    int size;
};

void run_thread(const Word* arguments);
void wait_for_block();
void wait_for_warp();
int lane();
Word exchange(Word own, int lane);

}  // namespace host
