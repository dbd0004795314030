# cmake -S examples/c -B build [-DMODEL=/path/to/net.popcnn] [-DCPU=aarch64] && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(classify C)

set(MODEL "${PROJECT_SOURCE_DIR}/../../src/popcnn/demo/fashion.popcnn"
    CACHE FILEPATH "A classifier with preprocessing")
set(CPU native CACHE STRING "The --target of popcnn export")
find_program(POPCNN popcnn)

add_custom_command(
    OUTPUT net.o net.h
    COMMAND "${POPCNN}" export "${MODEL}" net.o --target "${CPU}" --overwrite
    DEPENDS "${MODEL}"
    VERBATIM)

add_executable(classify classify.c net.o net.h)
target_include_directories(classify PRIVATE "${PROJECT_BINARY_DIR}")
target_compile_features(classify PRIVATE c_std_11)
