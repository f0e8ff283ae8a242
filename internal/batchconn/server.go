package batchconn

import (
	"crypto/tls"
	"net"
	"net/http"
)

// h2c is the name under which net/http hands a connection without TLS to
// x/net/http2. The hook takes a *tls.Conn, so it passes one that only carries it.
const h2c = "unencrypted_http2"

type carrier struct{ net.Conn }

func (c carrier) UnencryptedNetConn() net.Conn { return c.Conn }

// Install batches a server's h2c connections. It must come before the first of
// them. If they are not handed over in the way that it knows, it changes nothing.
func Install(server *http.Server) {
	serve := server.TLSNextProto[h2c]
	if serve == nil {
		return
	}
	server.TLSNextProto[h2c] = func(server *http.Server, conn *tls.Conn, h http.Handler) {
		if handed, ok := conn.NetConn().(interface{ UnencryptedNetConn() net.Conn }); ok {
			// A listener wrapper may have ended TLS, whose state must stay visible.
			plain := handed.UnencryptedNetConn()
			if _, secure := plain.(interface{ ConnectionState() tls.ConnectionState }); !secure {
				if _, done := plain.(*Conn); !done {
					conn = tls.Client(carrier{Wrap(plain)}, nil)
				}
			}
		}
		serve(server, conn, h)
	}
}
