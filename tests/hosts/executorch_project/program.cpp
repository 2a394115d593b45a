// Usage: program LAYER.pte HEAD_SIZE. It has no stock attention kernel.
#include <cstdlib>

int run_layer(const char* path, int dim);

int main(int count, char** arguments) {
  return count == 3 ? run_layer(arguments[1], std::atoi(arguments[2])) : 2;
}
