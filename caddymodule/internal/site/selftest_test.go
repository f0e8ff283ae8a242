package site

import (
	"context"
	"reflect"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
)

func TestALoggerThatIsNotWrappedFailsTheSelfTest(t *testing.T) {
	server := &loadedServer{Server: new(caddyhttp.Server)}
	require.NoError(t, Servers{server}.CheckLoggers(), "it has no secrets")
	server.secrets = new(secrets)
	require.Error(t, Servers{server}.CheckLoggers(), "it shows no logger")

	field := reflect.ValueOf(server.Server).Elem().FieldByName("errorLogger")
	*(**zap.Logger)(field.Addr().UnsafePointer()) = zap.NewNop()
	require.Error(t, Servers{server}.CheckLoggers(), "its logger came late")
	server.secrets.wrapLoggers(server.Server)
	require.NoError(t, Servers{server}.CheckLoggers())
}

func TestAServerWhoseJSONIsHiddenFailsTheSelfTest(t *testing.T) {
	server := &loadedServer{Server: new(caddyhttp.Server), hasSite: true}
	appJSON := httpAppJSON(caddy.Context{Context: context.Background()})
	server.config = func() (*serverConfig, error) { return readServerConfig(appJSON, server.Server) }
	require.ErrorContains(t, Servers{server}.CheckRoutes(), "the server's JSON")
}
