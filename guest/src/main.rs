fn main() -> std::process::ExitCode {
    sbx_guest::agent::main()
}
