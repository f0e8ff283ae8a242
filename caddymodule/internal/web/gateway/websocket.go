package gateway

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"time"

	"github.com/gorilla/websocket"

	"github.com/caddyetcd/caddy-etcd/internal/authtoken"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// socketGrace is how long a call that has ended may take to say why.
const socketGrace = time.Second

// serveWebSocket serves one call of the gateway, with a message for each request and each reply.
// etcd's library for this reads messages of any size, and would let a panic end Caddy.
func (g *Gateway) serveWebSocket(w http.ResponseWriter, r *http.Request) {
	upgrader := websocket.Upgrader{
		ReadBufferSize: 1 << 10, WriteBufferSize: 1 << 10, Subprotocols: []string{authtoken.Subprotocol},
		// The site has done that, for every kind of request.
		CheckOrigin: func(*http.Request) bool { return true },
	}
	conn, err := upgrader.Upgrade(w, r, nil)
	if err != nil {
		return // It has answered.
	}
	socket := &socket{conn: conn, header: http.Header{}}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	contain.OnDone(ctx, func() { contain.After(socketGrace, func() { _ = conn.Close() }) })

	body, requests := io.Pipe()
	var reading contain.Group
	reading.Go(func() { defer cancel(); socket.readInto(requests) })
	defer reading.Wait()
	defer conn.Close()
	defer body.Close()

	call := r.Clone(ctx)
	// As in HTTP/2, the body can be closed at no cost to the connection.
	call.Method, call.Body, call.ProtoMajor = http.MethodPost, body, 2
	authorization, found := authtoken.OfWebSocket(r)
	if found {
		call.Header.Set("Authorization", authorization)
	}
	g.serveJSON(socket, call)
	_ = conn.WriteControl(websocket.CloseMessage, websocket.FormatCloseMessage(websocket.CloseNormalClosure, ""), time.Now().Add(socketGrace))
}

// A socket is the two directions of a WebSocket, as the gateway's request and response.
type socket struct {
	conn   *websocket.Conn
	header http.Header
}

// readInto passes messages on as they arrive, and returns when the client has gone.
func (s *socket) readInto(requests *io.PipeWriter) {
	defer requests.Close()
	for {
		_, message, err := s.conn.NextReader()
		if err != nil {
			return
		}
		// If the gateway has stopped reading, the next message takes this one's place.
		_, _ = io.CopyBuffer(requests, message, make([]byte, 4<<10))
		_, _ = io.WriteString(requests, "\n")
	}
}

func (s *socket) Header() http.Header { return s.header }
func (*socket) WriteHeader(int)       {}
func (*socket) Flush()                {}

// Write sends one message, as the gateway writes each reply whole.
func (s *socket) Write(p []byte) (int, error) {
	message := bytes.TrimSpace(p)
	if len(message) == 0 {
		return len(p), nil
	}
	return len(p), s.conn.WriteMessage(websocket.TextMessage, message)
}
