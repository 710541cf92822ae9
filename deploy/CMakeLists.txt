# What `cmake --install` installs, and the same as a .deb.
include(GNUInstallDirs)
set(root ${PROJECT_SOURCE_DIR})

install(TARGETS tensord)
install(FILES ${root}/core/include/tensord_plugin.h TYPE INCLUDE)
install(FILES ${root}/README.md ${root}/CONTRIBUTING.md TYPE DOC)
install(DIRECTORY ${root}/docs TYPE DOC)
install(FILES haproxy.cfg kubernetes.yaml kubernetes-gpu.yaml
  DESTINATION ${CMAKE_INSTALL_DOCDIR}/deploy)
if(TARGET manual)
  set(made ${PROJECT_BINARY_DIR}/config/reference)
  install(FILES ${made}/tensord.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
  install(FILES ${made}/tensord.bash RENAME tensord
    DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
endif()

# systemd looks in lib/, whatever the libraries' directory is called.
install(FILES tensord.socket DESTINATION lib/systemd/system)
install(FILES sysusers.conf RENAME tensord.conf DESTINATION lib/sysusers.d)
configure_file(install_service.cmake.in install_service.cmake @ONLY)
install(SCRIPT ${CMAKE_CURRENT_BINARY_DIR}/install_service.cmake)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The tensord project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "serves the tensors of model files over HTTP")
set(CPACK_PACKAGE_DESCRIPTION "\
tensord indexes directories of models as they are, and serves any tensor or
slice: as stored, or dequantized and converted. It reads safetensors, GGUF,
PyTorch, ONNX, burnpack and NumPy files.")
set(CPACK_SET_DESTDIR ON)
set(CPACK_INSTALL_PREFIX /usr)
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
# Whatever the builder's umask.
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "procps") # `systemctl reload` runs its kill
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
file(GLOB CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA debian/*)
include(CPack)
