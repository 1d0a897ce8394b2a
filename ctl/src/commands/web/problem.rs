//! Why a request isn't answered, with its HTTP status.

use berth_client::{BadRequest, Refused};
use berth_results::BadQuery;
use http::StatusCode;
use tonic::Code;

#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub struct Problem(pub StatusCode, pub String);

pub fn problem(status: StatusCode, message: impl ToString) -> anyhow::Error {
    Problem(status, message.to_string()).into()
}

pub fn bad_request(message: impl ToString) -> anyhow::Error {
    problem(StatusCode::BAD_REQUEST, message)
}

pub fn status_of(error: &anyhow::Error) -> StatusCode {
    if let Some(Problem(status, _)) = error.downcast_ref() {
        return *status;
    }
    match error.downcast_ref::<Refused>().map(|refused| refused.code) {
        Some(Code::Unauthenticated) => StatusCode::UNAUTHORIZED,
        Some(Code::PermissionDenied) => StatusCode::FORBIDDEN,
        Some(Code::NotFound) => StatusCode::NOT_FOUND,
        Some(Code::FailedPrecondition) => StatusCode::CONFLICT,
        _ if error.is::<BadRequest>() || error.is::<BadQuery>() => StatusCode::BAD_REQUEST,
        _ => StatusCode::BAD_GATEWAY,
    }
}
