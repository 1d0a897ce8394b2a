//! Quantities as people write them. Each error says what would have been accepted.

use std::time::Duration;

type Parsed<T> = Result<T, String>;

/// Long enough for any job, and short enough that no deadline overflows.
pub const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 86_400);

const A_DURATION: &str = "a duration: `90s`, `2h`, `1h30m`, `1:30:00`, or seconds";

const SIGNALS: [(&str, i32); 9] = [
    ("HUP", 1),
    ("INT", 2),
    ("QUIT", 3),
    ("ABRT", 6),
    ("KILL", 9),
    ("USR1", 10),
    ("USR2", 12),
    ("ALRM", 14),
    ("TERM", 15),
];

pub fn duration(text: &str) -> Parsed<Duration> {
    let parsed = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) if text.contains(':') => return clock_time(text),
        // humantime reads `1M` as a month, which nobody means by a timeout.
        Err(_) if text.contains('M') => None,
        Err(_) => humantime::parse_duration(&text.to_ascii_lowercase()).ok(),
    };
    parsed.filter(|parsed| *parsed <= MAX_DURATION).ok_or_else(|| A_DURATION.into())
}

/// `1:30:00`, or `2-12:00:00` with days, as Slurm writes it.
fn clock_time(text: &str) -> Parsed<Duration> {
    let (days, time) = text.split_once('-').unwrap_or(("0", text));
    let numbers = [days].into_iter().chain(time.split(':')).map(|part| part.parse::<u16>().ok().map(u64::from));
    match numbers.collect::<Option<Vec<_>>>().as_deref() {
        Some(&[days @ ..36_000, hours @ ..10_000, minutes @ ..60, seconds @ ..60]) => {
            Ok(Duration::from_secs(((days * 24 + hours) * 60 + minutes) * 60 + seconds))
        }
        Some([0, first, second]) => {
            Err(format!("`{first}h{second}m` or `{first}m{second}s`, since it could mean either"))
        }
        _ => Err(A_DURATION.into()),
    }
}

pub(crate) fn positive_duration(text: &str) -> Parsed<Duration> {
    let parsed = duration(text)?;
    if parsed < Duration::from_millis(1) { Err("a duration above zero".into()) } else { Ok(parsed) }
}

/// A size in bytes. `GB` and `G` mean GiB, as they do on a GPU's box.
pub fn bytes(text: &str) -> Parsed<u64> {
    let wanted = || "a size with its unit: `512MiB`, `24GiB`".to_owned();
    let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let number = number.trim().parse::<f64>().ok().filter(|number| (0.0..1e12).contains(number)).ok_or_else(wanted)?;
    let shift = match unit.to_ascii_lowercase().as_str() {
        "" if number == 0.0 => 0,
        "b" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        _ => return Err(wanted()),
    };
    Ok((number * (1u64 << shift) as f64).ceil() as u64)
}

pub fn mebibytes(text: &str) -> Parsed<u64> {
    Ok(bytes(text)?.div_ceil(1 << 20))
}

pub(crate) fn signal(text: &str) -> Parsed<i32> {
    let upper = text.to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let known = SIGNALS.iter().find(|(known, number)| *known == name || number.to_string() == name);
    known.map(|(_, number)| *number).ok_or_else(|| format!("one of SIG{}", SIGNALS.map(|(name, _)| name).join(", SIG")))
}

pub fn show_signal(number: i32) -> String {
    let faults = [("ILL", 4), ("BUS", 7), ("FPE", 8), ("SEGV", 11), ("PIPE", 13)];
    let known = SIGNALS.iter().chain(&faults).find(|(_, known)| *known == number);
    known.map_or_else(|| format!("signal {number}"), |(name, _)| format!("SIG{name}"))
}

pub(crate) fn boolean(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => Err("`true` or `false`".into()),
    }
}

pub(crate) fn whole(text: &str, least: u32, most: u32) -> Parsed<u32> {
    let number = text.parse::<f64>().ok().filter(|n| n.fract() == 0.0 && (least.into()..=most.into()).contains(n));
    number.map(|number| number as u32).ok_or_else(|| format!("a whole number from {least} to {most}"))
}

/// A number in thousandths, so that it can be compared exactly.
pub(crate) fn thousandths(text: &str) -> Option<u32> {
    text.trim().parse::<f64>().ok().filter(|number| (0.0..=1e6).contains(number)).map(|n| (n * 1000.0).round() as u32)
}
