package upstream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"

	"golang.org/x/net/http2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// CheckStreamIDs fails if a Gate would let every reply through.
func CheckStreamIDs() error {
	var peer contain.Group
	defer peer.Wait()
	ours, theirs := net.Pipe()
	defer theirs.Close()
	peer.Go(func() { _ = http2.NewFramer(theirs, nil).WriteSettings() })
	peer.Go(func() { _, _ = io.Copy(io.Discard, theirs) })
	id, err := firstStreamID(func(context.Context, string) (net.Conn, error) { return ours, nil })
	if err == nil && id != 1 {
		return errors.New("a call does not show its HTTP/2 stream, so max_in_flight_size would not bound replies")
	}
	return err
}

// CheckUnsent fails if a call that was never sent would not go on to another connection.
func CheckUnsent() error {
	_, err := firstStreamID(func(context.Context, string) (net.Conn, error) { return nil, errSpent })
	if !unsent(err) {
		return fmt.Errorf("a call that was never sent cannot be told by its error: %w", err)
	}
	return nil
}

// firstStreamID starts a call on a new connection.
func firstStreamID(dial func(context.Context, string) (net.Conn, error)) (uint32, error) {
	client, err := target{}.connect(narrowWindow, grpc.WithContextDialer(dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return 0, err
	}
	defer client.Close()
	// gRPC's own deadline for connecting bounds the wait.
	stream, err := client.NewStream(context.Background(), &grpc.StreamDesc{}, "/self/Test")
	if err != nil {
		return 0, err
	}
	return streamID(stream), nil
}
