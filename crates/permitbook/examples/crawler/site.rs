//! A web server on loopback that stands in for every host, and a client for it.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;

pub struct Site(SocketAddr);

impl Site {
    /// Serves until the process ends, and tells `on_request` each URL before it answers.
    pub fn serve(on_request: impl Fn(String) + Send + 'static) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let address = listener.local_addr()?;
        thread::spawn(move || {
            for connection in listener.incoming() {
                if let Err(error) = connection.and_then(|client| answer(client, &on_request)) {
                    eprintln!("the site failed to answer: {error}");
                }
            }
        });
        Ok(Self(address))
    }

    pub fn fetch(&self, host: &str, path: &str) -> io::Result<String> {
        let mut server = TcpStream::connect(self.0)?;
        server.write_all(format!("GET {path} HTTP/1.0\r\nHost: {host}\r\n\r\n").as_bytes())?;
        io::read_to_string(server)
    }
}

fn answer(mut client: TcpStream, on_request: impl Fn(String)) -> io::Result<()> {
    let lines = BufReader::new(&client).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let path = head.first().and_then(|line| line.split(' ').nth(1));
    let host = head.iter().find_map(|line| line.strip_prefix("Host: "));
    let (host, path) = host.zip(path).ok_or(io::ErrorKind::InvalidData)?;
    on_request(format!("{host}{path}"));
    client.write_all(b"HTTP/1.0 200 OK\r\nContent-Length: 6\r\n\r\nhello\n")
}
