cmake_minimum_required(VERSION 3.25)
project(plait_examples LANGUAGES CXX)

find_package(plait REQUIRED)

add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE plait::plait)
