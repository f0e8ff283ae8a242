package batchconn

import (
	"bytes"
	"crypto/tls"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/net/http2"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestEveryByteArrivesInOrderBeforeTheClose(t *testing.T) {
	sent := make([]byte, 4<<20)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(sent)
	near, far := net.Pipe()
	go func() {
		conn, sizes := Wrap(near), rand.New(rand.NewPCG(1, 1))
		defer conn.Close()
		for rest := sent; len(rest) > 0; {
			n, err := conn.Write(rest[:min(len(rest), 1<<sizes.IntN(17))])
			if rest = rest[n:]; err != nil {
				return
			}
		}
	}()

	var got bytes.Buffer
	conn, sizes := Wrap(far), rand.New(rand.NewPCG(2, 2))
	for {
		if _, err := io.CopyN(&got, conn, 1<<sizes.IntN(17)); err != nil {
			require.ErrorIs(t, err, io.EOF)
			break
		}
	}
	require.True(t, bytes.Equal(sent, got.Bytes()))
}

func TestAPeerThatDoesNotReadHoldsWritesBackAndCannotHoldClose(t *testing.T) {
	near, far := net.Pipe()
	defer far.Close()
	conn, accepted := Wrap(near), make(chan int)
	_, err := conn.Write(make([]byte, maxPending))
	require.NoError(t, err)
	go func() {
		n, _ := io.Copy(conn, io.LimitReader(rand.NewChaCha8([32]byte{}), 100*maxPending))
		accepted <- int(n)
	}()
	require.NoError(t, conn.Close())
	require.LessOrEqual(t, <-accepted, 2*maxPending)
}

// This fails when a release of Go hands h2c over in another way, which would
// otherwise only show as lost speed.
func TestInstallReachesH2CConnections(t *testing.T) {
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	protocols := new(http.Protocols)
	protocols.SetUnencryptedHTTP2(true)
	server.Config.Protocols = protocols
	require.NoError(t, http2.ConfigureServer(server.Config, nil)) //nolint:staticcheck // As Caddy does.

	handed := make(chan net.Conn, 1)
	serve := server.Config.TLSNextProto[h2c]
	server.Config.TLSNextProto[h2c] = func(s *http.Server, conn *tls.Conn, h http.Handler) {
		handed <- conn.NetConn().(carrier).Conn
		serve(s, conn, h)
	}
	Install(server.Config)
	server.Start()
	defer server.Close()

	transport := &http.Transport{Protocols: protocols}
	defer transport.CloseIdleConnections()
	resp, err := (&http.Client{Transport: transport}).Get(server.URL)
	require.NoError(t, err)
	require.NoError(t, resp.Body.Close())
	require.Equal(t, http.StatusNotFound, resp.StatusCode)
	require.IsType(t, new(Conn), <-handed)
}
