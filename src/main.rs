fn main() -> std::process::ExitCode {
    fwagent::main()
}
